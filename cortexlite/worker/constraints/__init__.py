"""JSON Schemas, regexes and grammars, and the token masks that enforce them."""
