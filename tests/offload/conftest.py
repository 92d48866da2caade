import pytest

from tests.kit.cards import Cards


@pytest.fixture
def cards(tmp_path):
    """Make virtual cards of these sizes in MiB."""
    return lambda *mib, **options: Cards(tmp_path / "cards", *mib, **options)
