"""The limits that both ends of the protocol know. docs/security.md lists them for users."""

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

CHUNK_BYTES = 512 * KIB
MESSAGE_BYTES = 2 * MIB
# A status lists every device with its target.
STATUS_BYTES = 256 * MIB
MODULE_BYTES = 64 * MIB
BLOB_BYTES = 2 * GIB
TENSOR_BYTES = 4 * GIB
BLOBS_IN_REQUEST = 200
THREADS = 1024
TIME_LIMIT_SECONDS = 3600.0

NAME_CHARACTERS = 128
LABELS = 32
TARGET_CHARACTERS = 16 * KIB
ERROR_CHARACTERS = 1000
PRIORITY = 10
PAST_LEASES = 10_000
TUNES = 10_000
