"""How large a net's files and annotation files may be. docs/reference/limits.md states these."""

MOST_TEXT_BYTES = 16 * 2**20
MOST_WEIGHT_BYTES = 2**31 - 1  # protobuf's
MOST_NESTING = 32
MOST_LAYERS, MOST_BLOCKS = 50_000, 500_000
MOST_VALUES, MOST_AXES = 2**31 - 1, 32  # in a blob, as in Caffe
MOST_JSON_BYTES = 2**30
