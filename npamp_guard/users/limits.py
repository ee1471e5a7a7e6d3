"""Every bound on tokens and their keys. docs/limits.md lists them."""

TOKEN_CHARS = 32 << 10
CACHED_TOKEN_CHARS = 8 << 20  # in all, of the tokens whose signatures need not be checked again

KEYS_FRESH_SECONDS = 3600  # after which they are fetched again, while calls go on with the old ones
KEYS_USABLE_SECONDS = 24 * 3600  # if they cannot be
REFETCH_SECONDS = 10  # between two fetches, so that made-up key ids cannot flood the issuer
FETCH_SECONDS = 5
DOCUMENT_BYTES = 1 << 20  # of a discovery document or a key set
KEYS_TRIED = 8  # on one token, if it has no `kid` or several keys share it
