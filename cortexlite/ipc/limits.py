"""Every limit on what a client may bring. docs/deploy.md lists them for users."""

BODY_BYTES = 16 * 2**20
MEDIA_BODY_BYTES = 64 * 2**20  # on a server with a model that sees or hears
BODY_SECONDS = 60
HEADER_SECONDS = 15
SMALL_BYTES = 2**18  # a request this small never waits for a larger one
RECEIVING_BYTES = 128 * 2**20  # of all the larger bodies that are still arriving
NESTING = 128
JSON_CONTAINERS = 200_000
JSON_VALUES = 1_500_000
FORM_FIELDS = 1024

CHOICES = 128
SEQUENCES = 2048  # prompts times choices in one request
INPUTS = 4096  # texts to embed, or documents to rank
TEXTS_AMONG_IDS = 1024  # in the prompts and biases of llama-server's routes
MESSAGES = 10_000
STOPS = 256
STOP_CHARS = 1024
TOP_LOGPROBS = 20
ECHOED = 2**20  # prompt tokens, times choices, times one more than the alternatives
LISTED = 2**23  # generated tokens and their alternatives, in a reply that is not streamed
MEDIA = 100  # images and audio clips
MEDIA_BYTES = 40 * 2**20  # of each one's file
AUDIO_SECONDS = 1800  # of all the clips in a request
IMAGE_PIXELS = 120 * 10**6
IMAGE_SIDE = 2**16 - 1  # as in JPEG and GIF. Each row costs memory of its own.
IMAGE_MEMORY = 400 * 10**6  # to decode one. Scaling it takes about 80 MB more.
IMAGE_PARTS = 200_000  # chunks of a PNG, or segments of a JPEG
REQUEST_PIXELS = 10**9
TOOLS = 512
DEFINED_TOOLS = 10_000  # with the deferred ones, which the model is not shown until they are loaded
SCHEMA_BYTES = 2**20  # all the schemas and grammars of one request
OPTIONAL_PROPERTIES = 500  # of one object. Compiling them takes quadratic time, as with rules.
GRAMMAR_RULES = 1000
TOKENIZE_TOKENS = 2**18  # or the model's context, if that is longer
UNBROKEN_CHARS = 200_000  # a run with no white space in it, or of white space alone

TEMPLATE_SECONDS = 1.5
TEMPLATE_SECONDS_EACH = 0.02  # more, for each message
TEMPLATE_SECONDS_MOST = 30
TEMPLATE_CHARS = BODY_BYTES + 2**20

QUEUED_SEQUENCES = 4096  # for each model; --max-queue changes it
QUEUED_BYTES = 64 * 2**20  # four times that for a model that sees
UNREAD_EVENTS = 50_000
UNREAD_SECONDS = 60
KEEP_ALIVE_SECONDS = 5

IDLE_HANG_SECONDS = 10  # a worker with jobs that neither reports nor computes
BUSY_HANG_SECONDS = 300  # one that computes, and never reports

FLUSH_SECONDS = 60  # for a worker that is ending to write its cache to --cache-dir

USUAL_CONTEXT = 32768  # until a request needs more
POOLED_CONTEXT = 8192  # of an embedder or a reranker
SMALLEST_CONTEXT = 2048  # a context that was not set shrinks no further to fit
SLOTS = 128  # sequences that one model runs at once
LENT_CONNECTIONS = 16  # that 'cortexlite lend' serves at once

CATALOG_BYTES = 4 * 2**20
CATALOG_DEPTH = 16  # entries that name one another
CATALOG_SAVE_SECONDS = 5  # that an empty models.toml is taken to be in the middle of a save
STORED_RESPONSES = 100_000
STORED_BYTES = 4 * 2**30
PULLS = 16  # with the searches of the hub
SEARCH_CHARS = 200
SEARCH_RESULTS = 20
MARKDOWN_CHARS = 200_000  # of a reply that the page formats
MARKDOWN_DEPTH = 32
