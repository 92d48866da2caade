"""JSON Schemas, regexes and grammars, and the token masks that enforce them.

schema.py   walks and copies JSON Schemas
enforce.py  reduces a schema to what llguidance can enforce
lark.py     writes a reply's grammar
escaped.py  rewrites a regex or a grammar to match inside a JSON string
matcher.py  compiles a grammar, and gives the allowed tokens at each step

llguidance is imported where it is used, since it is a tenth of a worker's imports, and a plain
chat needs none of it.
"""
