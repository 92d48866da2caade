"""Messages, templates, images and infill, to prompt tokens.

prompts.py        the entry point: a job's prompts to checked tokens
chat.py           a chat to its tokens, with the grammar and the parser for its reply
template.py       a chat to text, through the model's chat template
capabilities.py   what a template can take, and a chat adapted to that
sandbox.py        Jinja, with limits on time and size
image_encoder.py  images to placeholder tokens, and later to embeddings
images.py         a request's image to pixels
infill.py         fill-in-the-middle prompts
"""
