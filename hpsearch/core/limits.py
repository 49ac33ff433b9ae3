"""Upper limits on config values. They are far above any real use, and only catch typing mistakes."""

MOST_GPUS = 2**20
MOST_LAYERS = 10_000
MOST_TOKENS = 2**24  # also the limit on the vocabulary size, and on the sequences in a batch
MOST_EXPERTS = 4096
MOST_PREDICTION_LAYERS = 16
