# The default of every key, except those in inference.yaml and those that the knobs and the backends declare.
# docs/reference.md says what each key means. The file that is chosen for each group overrides these values, and the
# command line overrides both.
defaults:
  - _self_
  - cluster: local
  - engine: auto
  - search_config: gpt3/tiny

action: search
strategy: guided
base_results_dir: results
from_job: null
from_log: []
observations: null
extra_knobs: {}
layout: null
layouts: null
output: null
search_config_value: null

hardware:
  card: ${search_config.default_hardware}
prices: {}

trials:
  mode: auto
  stall_seconds: auto
  tolerance: 0.02
  retry_failed: false

cluster:
  type: slurm
  time_limit: auto
  job_name_prefix: hpsearch-
  setup: []
  environment: {}
  python: auto
  max_jobs: 1
  retries: 2
  poll_seconds: 10
training_container: null
container_mounts: []

engine:
  name: torch
  profile: auto
  traits: {}
  compile: false
  path: null
  version: auto
  command: []
  knobs: [tp, pp, mbs, act_ckpt_layers]
  step_time_pattern: 'step_time:(?<![\w./-].{10})[ \t]*(?:(?P<ms>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?) ?ms|(?P<seconds>[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|nan|inf) ?(?:s|sec|seconds)?)(?!\w|\.\d| ?(?:[uµnm]s|min)\b)(?:[ \t]*step:[ \t]*(?P<step>\d+))?(?P<skipped>[ \t]*skipped$)?'
  peak_memory_pattern: 'peak_memory_gib:[ \t]*(?P<gib>[\d.]+(?:[eE][-+]?\d+)?)'
  layout_pattern: 'layout:(?P<pairs>(?:[ \t,]+\w+=\S+)+)'
  # A word before `loss:` makes it another loss, as in `eval loss:`, unless that word is listed here.
  loss_pattern: >-
    (?x)loss:(?:(?<![\w./-].{5})(?<![A-Za-z]\ .{5})|(?<=\b[Tt]rain[\ _/].{5})|(?<=\b[Tt]raining[\ _/].{5})
    |(?<=\b(?:lm|ms)\ .{5})|(?<=\dms\ .{5})|(?<=[\d\ ]s\ .{5})|(?<=(?:sec|nan|inf|GiB)\ .{5})|(?<=INFO\ .{5})
    |(?<=(?:seconds|skipped)\ .{5}))
    [\ \t]*(?:(?:tensor|Array)\(\[?)?(?P<loss>[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?|(?i:nan|inf|infinity)\b))

production:
  trainer: null
  version: auto
  command: []
  config: null
  time_limit: null

run_training_hp_search: true
run_inference_hp_search: auto

wandb:
  enable: false
  api_key_file: null
  project: null
mlflow:
  enable: false
  tracking_uri: null
  experiment: null

search_config:
  default_hardware: auto
  default_engine: auto
  train_settings:
    # The model.
    model_size_in_b: null
    num_layers: auto
    hidden_size: auto
    ffn_hidden_size: auto
    num_heads: auto
    num_kv_heads: auto
    head_dim: auto
    tied_embeddings: auto
    rope_theta: auto
    num_experts: auto
    experts_per_token: auto
    vocab_size: auto
    vocab_file: null
    seq_length: auto
    decoder_seq_length: auto
    mtp_layers: auto
    image_tokens: auto
    architecture: auto
    hf_config: null
    trust_remote_code: false
    custom_config: null

    # The training run.
    global_batch_size: auto
    precision: auto
    fp8_recipe: auto
    gradient_precision: auto
    optimizer_precision: auto
    precision_aware_optimizer: auto
    expert_capacity: auto
    routing: auto
    routing_imbalance: auto
    num_tokens_in_b: 300
    max_training_days: 10
    tflops_per_gpu: 140

    # The cluster.
    num_nodes: 1
    gpus_per_node: 8
    gpu_memory_gb: auto
    override_search_num_nodes: null

    # What is searched. The knobs' keys, such as tensor_parallel_sizes, come from hpsearch/core/knobs.py.
    libraries: []
    min_model_parallel_size: auto
    max_model_parallel_size: auto
    memory_headroom: 0.05

    # What the search may cost.
    limit_search_runs: 100
    max_gpu_hours: null
    max_steps_per_run: 50
    max_minutes_per_run: auto

    output_top_n: 10
    logs: null

  workload:
    objective: lm
    method: full
    optimizer: adamw
    master_weights: true
    flash_attention: auto
    lora_rank: 8
    lora_alpha: 16
    lora_targets: []
    max_new_tokens: 40
    num_generations: 8
    num_rollouts: 128
    ppo_epochs: 4
    num_layers_unfrozen: null
    reward_layers: 6
    reward_hidden_size: 768
    data_file: null
    text_field: auto
    tokenizer: null
