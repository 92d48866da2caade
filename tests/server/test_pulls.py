from cortexlite.models.progress import Progress
from cortexlite.server.pulls import DownloadSpeed


def test_a_downloads_speed_is_right_however_seldom_it_reports():
    for step in (10**4, 10**7):
        speed, seen = DownloadSpeed(), set()
        for file, resumed_at in (("a.gguf", 5 * 10**8), ("b.gguf", 0)):
            for received in range(0, 3 * 10**7, step):
                speed.add(
                    Progress("downloading", file, resumed_at + received, 10**9), received / 1.25e6
                )
                seen.add(speed.bytes_per_second)
        assert seen == {None, 1_250_000}
        speed.add(Progress("verifying", "b.gguf", 0, 10**9), 100)
        assert speed.bytes_per_second is None
