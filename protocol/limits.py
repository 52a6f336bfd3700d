"""Every bound and timeout, with its reason."""

KIB, MIB, GIB = 2**10, 2**20, 2**30

PROTOCOL_VERSION = 1
DEFAULT_PORT = 7700

# What is refused. Each is well above real use.
MAX_MESSAGE_BYTES = 8 * MIB  # A control message. Decoding can take 72 times as much.
MAX_NESTING = 32  # Containers within containers in a sample.
MAX_PEERS = 10_000  # Sessions on one broker.
MAX_STREAMS = 1_000  # Names on one broker.
MAX_NAME_CHARS = 200  # Of a stream or a job.
MAX_PARAMS_BYTES = 64 * KIB  # They travel with every lease.
MAX_PARALLEL = 1_024  # Open tasks: each is a line in a saved state.
MAX_RANGES = 4 * MAX_PARALLEL  # In one Want.
MAX_ROWS = 2**60  # In an epoch.
MAX_TRACEBACK_CHARS = 16_000  # Longer ones lose their middle.

# Liveness.
TICK_S = 0.25
HEARTBEAT_S = 0.5
SILENCE_S = 3.0  # Six missed heartbeats end a session. Starting another costs one round trip.
FETCH_SILENCE_S = 3.0  # A data connection that owes bytes and brings none is replaced; doubled each time.
FIRST_NOTICE_S = 3.0  # A wait logs its reason after this long,
NEXT_NOTICE_S = 30.0  # and then this often.
SAMPLE_TIMEOUT_S = 300.0  # Above the slowest cold read from object storage.
DEATHS_FOR_AN_ERROR = 3  # Fewer could be bad luck: the OOM killer, or an operator.

# The order of rows. Saved states rest on these, so a change needs a new state format.
TURN_ROWS = 8  # What each open task gives before the next one's turn.
DEFAULT_PARALLEL = 64
RANGE_TASK_ROWS = 256  # Indexed rows in a task, under steps that see one row at a time,
STATEFUL_TASK_ROWS = 4_096  # and under those that leave a remainder at each task's end.

# Sizing, which never changes the output.
CHUNK_S = 0.025  # Long enough to hide a chunk's messages, short enough to balance the workers.
CHUNK_BYTES = 32 * MIB
MAX_CHUNK_ROWS = 32_768
LEASES_PER_WORKER = 2  # One being made and one waiting, so that a worker never waits for the broker.
MOST_LEASES_PER_WORKER = 16  # For chunks so quick that a worker would run out while the messages travel.
BLOCK_BYTES = 8 * MIB  # A loader fetches small steps together, about this much, and twice that by network.
MAX_BLOCK_STEPS = 2_048
MARK_ROWS = 1_024  # A reader trims what it knows of a lane once that is longer.
PREFETCH_BYTES = 2 * BLOCK_BYTES  # What a replay client draws ahead.
MAX_TRANSIT_BYTES = 256 * MIB  # Fetched on top of that, to fill links with a long round trip.
PIECE_BYTES = 5 * MIB  # One sealed frame. Fewer calls, each of which waits for the GIL, beat staying in the cache.
WANTS_IN_A_WINDOW = 8  # How often a reader reports its place while it reads the rows that it has asked for.
CROWD_PEERS = 64  # With more, a broker gathers its work and its mail, which costs each peer a little delay.
WITNESSED_LANES = 256  # The latest that a rank was offered. Those are what another rank may not have seen yet.
EPOCHS_AHEAD = 2
SPARE_S = 30.0  # How long chunks and generators are kept for a job that may yet come.
MAX_GENERATORS = 4 * MAX_PARALLEL  # Suspended in one producer.
