# What each key means, for docs/reference.md. scripts/reference.py adds the short names, types and defaults.
# Each section names the `table` of that script which it describes. `under` is the path that its keys share.
title: Keys
intro: >-
  Set a key on the command line as `hpsearch KEY=VALUE`, or under its full path in a config file. A preset, an engine or
  a cluster file may replace the defaults that are shown here. `hpsearch --cfg job` prints the values that a command
  would use.


  The short names work on the command line, in sweeps and in the `overrides` of `hpsearch.api`, but not in files. Any
  longer ending of a full path works too. If several keys end in the same name, a top-level key wins, and then a key of
  `train_settings`. Any other ambiguous name is an error that lists the choices, and so are two spellings of one key
  with different values. A config group of your own hides a short name that is spelled the same.


  `null` leaves a key unset, and it means the same as `auto` unless both are listed. Write a list as `'KEY=[a,b]'`, or
  give a single value in its place. Write an entry of a mapping as `KEY.NAME=VALUE`. Upper limits of a million or more
  are not shown.
sections:
  - title: Config groups
    table: groups
    intro: A group's value chooses a file in the folder of that name under `conf/`. That file sets several keys at once.
    meanings:
      search_config: >-
        The job starts from this preset. `hpsearch --list` names the presets. A family also takes any other size, such
        as `gpt3/13b` or `llama/500m`, in any letter case. `hf/auto` reads the model from `hf_config`.
      engine: >-
        The training trials run on this trainer. `torch` is the built-in engine, `accelerate` and `deepspeed` run
        transformers' Trainer or TRL, `command` runs your own program, and `flax` is `command` with
        `examples/train_flax.py`. `auto` follows `default_engine`.
      cluster: >-
        Trials run on this machine (`local`), on Slurm (`slurm`, or `bcm`), on a list of hosts (`ssh`) or on Kubernetes.

  - title: What to do
    table: keys
    meanings:
      action: >-
        `search` runs trials and ranks the layouts. `plan` ranks them by prediction alone, `explain` shows where one
        layout's time and memory go, and `predict` adds predictions to a CSV; these three do not import torch. `profile`
        records a profiler trace of one trial. `report` rewrites the outputs from stored trials. `doctor` checks the
        machine or the cluster.
      run_training_hp_search: >-
        The training search runs if this is true. When you state traffic or a limit on it, the training search runs only
        if you set this key yourself.
      run_inference_hp_search: >-
        The inference search runs if this is true. With `auto`, it runs when you state traffic or a limit on it. It also
        runs when the config has `inference_settings`, both searches use the built-in engine, and no job would be
        submitted to a cluster.
      layout: >-
        `action=explain` and `action=profile` work on this layout. Give a `Config Name` or any part of one, such as
        `tp2_ep8_etp1_dispatcher-deepep`. Knobs that you leave out take their best values. Without this key, `explain`
        describes the winner.
      layouts: >-
        `action=predict` reads this CSV, whose columns are listed under [Layouts files](#layouts-files).
      output: >-
        `action=predict` writes this CSV.
      base_results_dir: >-
        Results go to `<model>/<size>` under this folder, and nothing is written outside it. Its file system must
        support `flock`, or hpsearch refuses to search.
      search_config.train_settings.logs: >-
        Results go to exactly this folder, instead of `<base_results_dir>/<model>/<size>`.
      search_config.train_settings.output_top_n: >-
        The terminal shows this many rows of the ranking. A traced or profiled search also ranks only this many.
      search_config.default_hardware: >-
        A preset names its usual card here. The `tiny` presets use `local`, which on Slurm means one node of the
        cluster's GPUs.
      search_config.default_engine: >-
        A preset names its usual engine here. `auto` is `torch` for plain pretraining and `accelerate` for any other
        workload.
      search_config_value: hpsearch sets this to the name of the chosen preset, so that other values can interpolate it.

  - title: Your own job
    table: keys
    meanings:
      from_job: >-
        hpsearch reads the job from this launch script or trainer config, and uses its layout as the baseline. Keys on
        the command line override what the file says.
      from_log: >-
        hpsearch reads step times, peak memory and the layout from these logs of your runs. A log of another layout,
        model or node count on the same cluster also corrects the predictions.
      observations: >-
        Runs of your trainer on your cluster correct the predictions. Give the results folder of earlier measured
        searches, or a CSV with the columns of a [layouts file](#layouts-files). The last 200 runs count.
      extra_knobs: >-
        Each entry lists the values to search for one of your own options or environment variables, as in
        `extra_knobs.NCCL_ALGO=[Ring,Tree]`. A name in capitals is an environment variable. Options that set the batch,
        the sequence length or the layout are refused.

  - title: The model
    table: keys
    under: search_config.train_settings
    intro: >-
      A preset, a size or a Hugging Face config gives the model a shape, and each key that you set replaces one part of
      it. A size on `auto` keeps the value or the proportions of that shape. For a `model_type` that hpsearch has no
      family for, only `seq_length` can be changed.
    meanings:
      hf_config: >-
        The model is read from this Hugging Face hub name, folder or config.json. No weights are downloaded. The key
        needs `search_config=hf/auto`, and its short name `model` sets that too.
      trust_remote_code: Code in the model's repository runs only if this is true.
      model_size_in_b: >-
        The model has about this many billion parameters, all experts included. hpsearch takes the family's nearest
        standard shape, and adjusts its depth if the size is more than 6% off. With `null`, it recommends `days x 86400
        x GPUs x FLOP/s / (8 x tokens)` parameters.
      architecture: >-
        The model belongs to this family. A preset needs the key only if its folder has another name than its family.
      num_layers: >-
        The model has this many layers. For T5 and mT5, it counts the layers of one stack. A pattern of windowed and
        full attention is continued to the new depth.
      hidden_size: >-
        The hidden states have this width. The FFN size and the number of heads scale with it, unless you set them too.
      ffn_hidden_size: >-
        The feed-forward network has this inner width. In a mixture of experts, it is the width of one expert.
      num_heads: Attention has this many query heads.
      num_kv_heads: Attention has this many key and value heads. The number must divide `num_heads`.
      head_dim: Each attention head has this width.
      tied_embeddings: The output head shares its weights with the embedding if this is true.
      rope_theta: Rotary position embeddings use this base.
      num_experts: Each expert layer has this many routed experts. The family must have experts.
      experts_per_token: The router sends each token to this many experts.
      vocab_size: The vocabulary has this many tokens.
      vocab_file: >-
        `vocab_size` is taken from this vocab.json, vocab.txt or tokenizer.json, or from a folder or hub repository that
        has one. The size is the highest token id plus one, added tokens included.
      seq_length: >-
        A training sequence has this many tokens, up to 2^24. For T5 and mT5, it is the encoder's length. For a Hugging
        Face config, `auto` is the model's longest sequence, up to 4,096.
      decoder_seq_length: The decoder of T5 or mT5 gets this many tokens. `auto` is a quarter of `seq_length`.
      mtp_layers: >-
        The model has this many layers for multi-token prediction. `auto` is the number in its config. These layers do
        not count towards the model's parameters and FLOPs.
      image_tokens: >-
        This many of a sample's `seq_length` tokens come from the vision tower. `auto` is 0, so the tower takes memory
        but no time.
      custom_config: >-
        This NeMo training config fills in the shape, the sequence length and the global batch, where those are on
        `auto`.

  - title: The training run
    table: keys
    under: search_config.train_settings
    meanings:
      global_batch_size: >-
        One optimizer step trains on this many sequences. The search never changes it. `auto` is 4M tokens, or 0.5M
        tokens for a model below 1B parameters, or 4 sequences per GPU below 10M. BERT and T5 take the batch of their
        presets.
      precision: >-
        The model computes in this format. `auto` is the first of `bf16`, `fp16` and `fp32` that the GPU and the trainer
        support. `fp8`, `mxfp8` and `nvfp4` need a trainer and a card that have them.
      num_tokens_in_b: >-
        The whole run trains on this many billion tokens. `Days to Train`, `GPU Hours`, `Cost` and the recommended model
        size follow from it.
      max_training_days: >-
        The run should finish within this many days. A comparison of cards or node counts uses it as its deadline, and
        the recommended model size follows from it.
      tflops_per_gpu: The recommended model size assumes that each GPU sustains this many TFLOP/s.

  - title: Numerics and routing
    table: keys
    under: search_config.train_settings
    intro: >-
      These settings change what the model learns, so a search never chooses them. They are modelled and written to the
      launch files, and a trainer that lacks one of them gets no launch file. `auto` reads the value from your
      `production.command` for Megatron-LM or Megatron-Bridge, and otherwise leaves it to the trainer. A `precision` of
      fp8, mxfp8 or nvfp4 is read from that command too.
    meanings:
      fp8_recipe: >-
        fp8 training uses this scaling recipe. If it is not set, Megatron-LM uses `delayed` and Megatron-Bridge uses
        `tensorwise`.
      gradient_precision: Gradients are accumulated and reduced in this format.
      optimizer_precision: Adam's two moments are stored in this format.
      precision_aware_optimizer: >-
        If this is true, the optimizer stores only the 16 bits of each fp32 master weight that the bf16 weight lacks.
      expert_capacity: Each expert's tokens are dropped or padded to this multiple of an even share.
      routing: >-
        `natural`, which applies if nothing else is stated, predicts that some EP ranks get more tokens than others.
        `balanced` predicts an even load, and changes nothing else. `forced` also makes the launch file force an even
        load, as benchmarks do.
      routing_imbalance: >-
        Under natural routing, the busiest EP rank gets this multiple of the mean number of tokens. Set it if you have
        measured it. `auto` is `1 + 0.3 x sqrt(log8(EP))`.

  - title: Fine-tuning
    table: keys
    under: search_config.workload
    meanings:
      objective: >-
        `lm` trains on the model's own loss. `sft`, `dpo` and `grpo` use TRL's trainers, and `ppo` uses hpsearch's own
        PPO step.
      method: >-
        `full` trains all weights, and `lora` trains adapters. `qlora_4bit` trains adapters on weights in NF4 with
        double quantisation, and `qlora_8bit` on weights in 8 bits.
      optimizer: The weights are updated by this optimizer.
      master_weights: >-
        The trained weights are kept in fp32 if this is true. Set it to false if your script loads the model in 16 bits
        and trains it as it is. That changes memory greatly, except under FSDP, which casts the weights back to fp32.
      flash_attention: >-
        `auto` uses the best attention kernel that the GPU has. `true` is refused on a card without flash attention, and
        `false` keeps all attention scores in memory.
      lora_rank: The LoRA adapters have this rank.
      lora_alpha: The LoRA adapters use this scaling factor.
      lora_targets: >-
        The modules with these names get adapters, and `[all-linear]` adapts every linear layer. An empty list means
        PEFT's default for the family. Give the targets that you really use, since `all-linear` can need 40% more
        memory.
      max_new_tokens: >-
        GRPO and PPO generate this many tokens, always in full. They are the end of `seq_length`, and the rest is the
        prompt.
      num_generations: GRPO generates this many completions for each prompt. The number must divide the global batch.
      num_rollouts: >-
        One PPO iteration generates this many rollouts, over all ranks. The number must be a multiple of the global
        batch.
      ppo_epochs: PPO trains on each set of rollouts for this many epochs.
      num_layers_unfrozen: PPO trains only this many layers at the top of the model. `null` or `-1` trains all of them.
      reward_layers: PPO's reward model, a DistilBERT, has this many layers.
      reward_hidden_size: PPO's reward model has this hidden size.
      data_file: >-
        Trials use the first 256 samples of this file, instead of random tokens of full length. It may hold lines of
        text, JSON lines or a JSON array.
      text_field: >-
        Each JSON sample has its text or chat in this field. `auto` takes `text`, `messages` or `conversations`, or else
        joins an instruction or a prompt with its answer. Chats go through the tokenizer's chat template.
      tokenizer: >-
        `data_file` is tokenised with the tokenizer of this hub name, folder or tokenizer.json. By default, it is the
        tokenizer of `hf_config`.

  - title: GPUs and prices
    table: keys
    meanings:
      hardware.card: >-
        The job runs on this card. Set it as `hardware=h100`, or give `action=plan` a list of cards to compare. `auto`
        is the card that NVML or the cluster reports where trials run. If none is found, an A100 80 GB is assumed with a
        note, and no trial is timed on a cluster under that guess. `local` is this machine's GPUs, or else up to 4 CPU
        cores that share half of its memory. With `local`, the nodes and GPUs are this machine's too, unless the command
        line sets them.
      search_config.train_settings.num_nodes: >-
        The job runs on this many nodes. `action=plan` also takes a list of counts to compare. With `cluster=ssh`, it
        defaults to all the hosts. A deployment under traffic is limited to these nodes only if you set the key
        yourself.
      search_config.train_settings.gpus_per_node: >-
        Each node has this many GPUs. A card whose nodes come in one size, such as the GB200, replaces the default.
      search_config.train_settings.gpu_memory_gb: >-
        Each GPU has this much memory, in GB as the card is sold. A measured trial is held to this size even on a larger
        card.
      prices: >-
        Each entry is the price of one GPU for one hour, in any currency, as in `prices.h100=2.5`. The card is named as
        for `hardware`. No prices are shipped.

  - title: The search space
    table: keys
    under: search_config
    intro: >-
      Each knob's key lists the values that the training search may try, as in `tp=2` or `'tp=[1,2,4]'`. With `auto`,
      hpsearch chooses among the valid values. A knob is searched only for a trainer that supports it. DP has no key,
      because it follows from the number of GPUs and the other parallel sizes.
    meanings:
      train_settings.tensor_parallel_sizes: Tensor parallelism (TP) splits each layer over this many GPUs.
      train_settings.pipeline_parallel_sizes: Pipeline parallelism (PP) splits the layers into this many stages.
      train_settings.virtual_pipeline_sizes: >-
        Each pipeline stage holds this many interleaved chunks of layers (VP). 1 means no interleaving.
      train_settings.context_parallel_sizes: >-
        Context parallelism (CP) splits each sequence over this many GPUs. `auto` tries each size that leaves a rank at
        least 4,096 tokens.
      train_settings.expert_parallel_sizes: >-
        Expert parallelism (EP) spreads the experts over this many groups of GPUs. As in Megatron, TP x PP x CP x DP is
        still the number of GPUs.
      train_settings.micro_batch_sizes: A micro-batch has this many sequences.
      train_settings.act_ckpt_layers: >-
        Activation checkpointing recomputes this many whole layers of each stage, or of each chunk if the pipeline is
        interleaved. `auto` finds the fewest with which the layout fits.
      train_settings.zero_stages: >-
        ZeRO stage 0 replicates everything. Stage 1 shards the optimizer state, stage 2 also the gradients, and stage 3
        also the weights.
      train_settings.zero_group_sizes: >-
        ZeRO shards within groups of this many replicas, and each group holds a whole copy. 0 shards over all replicas.
      train_settings.expert_tensor_parallel_sizes: >-
        Expert tensor parallelism (ETP) splits each expert over this many GPUs. `auto` tries TP and 1.
      train_settings.pipeline_schedules: The pipeline runs its micro-batches on this schedule.
      train_settings.dispatchers: >-
        Tokens travel to their experts through this dispatcher. `auto` tries DeepEP and HybridEP only if their library
        is available (see `libraries`).
      train_settings.recompute_modules: >-
        Every layer recomputes these modules, which have Megatron's names. They cannot be combined with checkpointed
        layers.
      train_settings.cuda_graphs: >-
        CUDA graphs capture nothing (`none`), the routers (`router`), all of a layer except its experts (`layers`), or
        the whole step (`full`).
      train_settings.tp_overlap: Tensor-parallel communication overlaps with computation if this is true.
      train_settings.dp_overlap: Data-parallel communication overlaps with computation if this is true.
      train_settings.ep_overlap: Expert-parallel communication overlaps with computation if this is true.
      workload.offloads: In fine-tuning, 1 keeps the optimizer state in host memory, and 2 also keeps the weights there.
      workload.rollout_chunk_sizes: Each PPO rank generates this many sequences at once.
      train_settings.min_model_parallel_size: TP x PP must be at least this large.
      train_settings.max_model_parallel_size: TP x PP must be at most this large.
      train_settings.libraries: >-
        Your trainer has these libraries. Without this key, their dispatchers are searched only if you list them, your
        command uses them, or they are installed beside the trainer. A plan says what a missing library would gain.
      train_settings.memory_headroom: >-
        A ranked layout must leave this fraction of a GPU's memory free, for saving checkpoints and for evaluation.

  - title: Trials and their limits
    table: keys
    intro: These keys apply to the inference search too. Each search has the whole of each limit to itself.
    meanings:
      strategy: >-
        `guided` tries the layout that is expected to save the most time, until no untried layout is likely to win.
        `grid` tries every layout that is expected to fit. `tpe` follows Optuna's TPE sampler, and in the inference
        search it is the same as `guided`.
      trials.mode: >-
        `full` runs each layout on all its ranks. `slice` times one rank's share of a few layers on one GPU. `trace`
        runs the step on fake tensors, which shows its memory but not its time. `auto` takes the first of these that the
        machine allows.
      trials.tolerance: >-
        A trial stops timing once the relative standard error of its step time is this low. 0 runs all of
        `max_steps_per_run`.
      trials.stall_seconds: >-
        A trial is ended if it shows no progress for this many seconds. For the built-in engine, progress is the start
        of a micro-batch, and for your own trainer it is any output. `auto` is 300, or three predicted steps of your own
        trainer if that is longer.
      trials.retry_failed: If this is true, stored trials that ended in `error`, `timeout` or `host_oom` run again.
      search_config.train_settings.limit_search_runs: >-
        A search has at most this many trials, stored trials and reruns included.
      search_config.train_settings.max_gpu_hours: No trial starts once the search has used this many GPU-hours.
      search_config.train_settings.max_steps_per_run: >-
        A trial runs at most this many steps, warm-up included. The runs that confirm the winner take all of them. In
        the inference search, a step is one batch.
      search_config.train_settings.max_minutes_per_run: >-
        A trial may run for this many minutes. `auto` is 20 minutes or 15 predicted steps, whichever is longer.

  - title: The trainer that is timed
    table: keys
    under: engine
    intro: >-
      The four patterns are regular expressions for what your trainer prints. `engine=megatron`, `nemo` and `torchtitan`
      bring their own.
    meanings:
      name: Trials run on this trainer. Choosing `engine=NAME` sets this key, along with that trainer's patterns.
      path: >-
        Megatron-LM, NeMo or torchtitan is run from this checkout. Megatron-LM and torchtitan can use their installed
        package instead.
      version: >-
        Trials and launch files are written for this release of megatron-core, torchtitan or transformers. `auto` asks
        the checkout or the installed package. Set it if the trainer is inside a container or comes from
        `cluster.setup`, where hpsearch cannot look.
      command: >-
        With `engine=command`, this command runs once on each node and starts that node's ranks. Placeholders such as
        `{tp}` and `{mbs}` are filled in, and no shell expands it.
      knobs: >-
        With `engine=command`, these knobs are searched. Any other knob stays off, or at the single value that you give
        it. Add `stage_layers` if your trainer can split layers unevenly, and `sequence_parallel` if it has sequence
        parallelism.
      compile: The built-in engine applies `torch.compile` to each layer if this is true.
      profile: >-
        Predictions use this trainer profile from `conf/trainer/`. `auto` is the engine's own, and for `engine=command`
        it is that of `production.trainer`, or else `generic`. With `engine=torch`, only `plan` and `explain` accept
        another profile.
      traits: >-
        Each entry replaces one key of the [trainer profile](#trainer-profiles), as in
        `engine.traits.fused=[rms_norm,loss]`.
      step_time_pattern: >-
        This pattern finds the time of one optimizer step. The default reads `step_time: 1.93` or `step_time: 950ms`,
        which `step: 7` and `skipped` may follow. The time is in the first group, or in one named `seconds`, `ms`,
        `steps_per_second` or `tokens_per_second_per_gpu`. The groups `step` and `skipped` are optional.
      loss_pattern: >-
        This pattern finds the step's loss. The default reads `loss: 2.31`. The loss is in the first group or in one
        named `loss`, and a group named `nan` matches words that mean a loss that is not finite. With `null`, a run that
        diverges can win.
      peak_memory_pattern: >-
        This pattern finds a GPU's peak memory. The default reads `peak_memory_gib: 71.2`. The size is in the first
        group, or in one named `gib`, `mib`, `allocated_mib` or `reserved_gib`. Without a reading, `memory_headroom` is
        not checked. A reading at every step also reveals memory that grows.
      layout_pattern: >-
        This pattern finds the layout that really ran. The default reads `layout: tp=2 dp=4 world_size=8`. Name each
        group after a placeholder. A trial that ran another layout than was requested is not ranked.

  - title: The production launch
    table: keys
    under: production
    meanings:
      trainer: >-
        The winner will be launched with this trainer, so only layouts that it can run are searched, whichever engine
        does the timing.
      version: The launch files are written for this release of the production trainer. It works like `engine.version`.
      command: >-
        The launch file is based on this command of yours. The layout replaces the options that conflict with it, and
        the part that starts the ranks is rewritten. No shell expands it, so a bare `$NAME` is refused; write
        `${oc.env:NAME}` instead. Without a command, the launch file holds the model and the layout, and passes further
        arguments on.
      config: >-
        The layout is merged into a copy of this DeepSpeed JSON, Accelerate YAML or torchtitan TOML. By default, it is
        the file that your command names.
      time_limit: The production job gets this time limit, in `train.sbatch` and in the launchers for ssh and Kubernetes.

  - title: Any cluster
    table: keys
    meanings:
      cluster.type: >-
        Trials run on this backend. `cluster=NAME` sets it, so a plain run has `local`. The default applies to a cluster
        file of your own that names no type, as the files of bignlp-hp-tool do not.
      cluster.setup: >-
        These lines of shell, such as `module load cuda`, run before the ranks start. They do not apply to trials with
        `cluster=local`.
      cluster.environment: >-
        Every rank gets these environment variables, with `cluster=local` too. A variable whose name ends in `KEY`,
        `TOKEN`, `SECRET` or `PASSWORD` is never written to a file or a command line. Export such a secret yourself
        before you run a launch file.
      cluster.python: >-
        The built-in engine and the placeholder `{python}` use this Python on the nodes. For the built-in engine, it
        needs hpsearch's dependencies. On Slurm, `auto` is the Python that runs hpsearch, or `python` in a container.
        Over ssh, it is the same Python if the hosts have it, and else `python3`. On Kubernetes, it is `python3`.
      cluster.time_limit: >-
        A trial's Slurm job has this time limit. `auto` is `max_minutes_per_run` plus two minutes, and 20 more if a
        container must be pulled.
      cluster.job_name_prefix: The name of each job starts with this text. A trial's Config Name follows it, which on Kubernetes is cut short.
      cluster.max_jobs: >-
        Slurm or Kubernetes gets this many trials at a time, each on `num_nodes` nodes. With more, the search ends
        sooner but may run more trials.
      cluster.retries: >-
        A trial is repeated up to this many times after a fault of the cluster, such as preemption or a lost node.
      cluster.poll_seconds: hpsearch asks the scheduler about a job at this interval, in seconds.
      cluster.workdir: >-
        Over ssh and on Kubernetes, `setup` and your command start in this folder. By default, they start in this
        machine's working directory if the node has it, and else in the host's home or the image's working directory.
      training_container: >-
        Trials run in this container image. On Slurm it is passed to pyxis, and on Kubernetes it is the default for
        `cluster.image`. It is not supported over ssh.
      container_mounts: >-
        pyxis mounts these paths, each given as `PATH` or `SOURCE:TARGET`. The working directory, the trial's folder and
        `engine.path` are mounted for you.

  - title: Slurm
    table: keys
    under: cluster
    meanings:
      partition: Jobs are submitted with this `--partition`.
      account: Jobs are submitted with this `--account`.
      qos: Jobs are submitted with this `--qos`.
      reservation: Jobs are submitted with this `--reservation`.
      constraint: Jobs are submitted with this `--constraint`.
      mem: Jobs are submitted with this `--mem`.
      exclusive: Jobs ask for whole nodes if this is true, because another job on the node would disturb the timings.
      gpus_per_node: >-
        Jobs ask Slurm for this many GPUs on each node. `auto` is the number that the job uses. `null` asks for none,
        for a cluster where Slurm does not schedule GPUs.
      gpus_per_task: >-
        This number is requested as GPUs per node instead, because every rank must see all the GPUs of its node.
      cpus_per_gpu: >-
        A job that is not exclusive asks for this many CPUs for each GPU. Its `--cpus-per-task` is passed on to `srun`,
        which does not inherit it from Slurm 22.05 to early 23.11. A step inside an allocation gets all of the
        allocation's CPUs.
      segment: >-
        Where NVLink joins the nodes of a rack, jobs ask for this many nodes in each rack with `--segment`. `auto` is
        the number that the plan assumes, and `null` asks for nothing.
      sbatch_args: >-
        `sbatch` gets these further options, such as `[--gres=gpu:a100:8]`. Node and task counts are not allowed.
      srun_args: >-
        `srun` gets these further options, such as `[--mpi=pmix]`. Node and task counts are not allowed.

  - title: SSH
    table: keys
    under: cluster
    meanings:
      hosts: >-
        Trials run on these hosts, named as ssh takes them, such as `gpu1`, `user@gpu1` or `ssh://user@gpu1:2222`. A job
        uses the first `num_nodes` of them. Give either this key or `hostfile`.
      hostfile: >-
        The hosts are read from this DeepSpeed or MPI hostfile. Each line names a host, optionally with `slots=8` or
        `:8` for its GPUs.
      ssh_args: >-
        `ssh` gets these further options, such as `-F my_config` or `-i my_key`.
      master_addr: >-
        The other hosts reach the first host at this address. By default, it is the address at which ssh reached that
        host. Set it if the ranks should connect over another network.

  - title: Kubernetes
    table: keys
    under: cluster
    meanings:
      namespace: Jobs are created in this namespace. The default comes from your kubeconfig.
      context: >-
        `kubectl` uses this context. The default comes from your kubeconfig.
      image: Pods run this image. By default, it is `training_container`, or else the image in the pod template.
      queue: >-
        Jobs go to this Kueue LocalQueue. They are then created suspended, and may wait in the queue for any length of
        time.
      pod_template: >-
        Pods are based on this YAML file, which holds a Pod, a PodTemplate, a Job or only a pod's spec. A template that
        holds a secret's value is refused.
      gpu_resource: The device plugin offers GPUs under this resource name.
      pending_seconds: >-
        A job may wait this many seconds for a node or for quota. Pulling an image may take 20 minutes more.

  - title: Inference and serving
    table: keys
    under: search_config.inference_settings
    intro: >-
      These keys apply both to the search for a static batch and to the search under traffic. The model and the card are
      those of the training job. Where training has a key of the same name, put `run.` before it, as in
      `run.engine=vllm`.
    meanings:
      run.engine: >-
        Inference trials run on the built-in engine (`torch`), on vLLM, or on your own command. Under traffic, `torch`
        runs no trials, so the ranking is predicted. The top-level `engine` is only for training.
      run.profile: >-
        Predictions use this server profile from `conf/server/`. For a static batch, `auto` is `torch` if the built-in
        engine is timed or vLLM lacks the model, and otherwise `vllm`. Under traffic, `auto` is `vllm`, and `sglang` and
        `trtllm` are the other choices.
      run.tensor_parallel_sizes: >-
        The search tries these tensor-parallel sizes for a replica. On `auto`, a replica stays within one node, unless
        its weights would fill more than half of that node. For a static batch, it never takes more than `num_nodes`.
      run.pipeline_parallel_sizes: >-
        The search tries these numbers of pipeline stages for a replica, within the same limits.
      run.data_type: >-
        The KV cache and all weights that are not quantised have this type. `auto` is the first of `bf16`, `fp16` and
        `fp32` that the GPU supports.
      run.gpus_per_node: A replica may use this many GPUs of each node. `auto` is the same as in training.
      run.top_n: >-
        The terminal shows this many rows. For a static batch, this many are also measured, if so many meet the limit.
      run.time_limit: One trial may take this long, as in `0:30:00`. By default, the limit is the same as in training.
      run.results_dir: Results go to this folder. By default, they go to the folder of the training search.
      run.vllm_model: >-
        vLLM loads this hub name or folder, and its config.json gives the quantisation and the longest request. `auto`
        is `hf_config`, if that names a whole model whose shape you did not change.
      run.vllm_args: >-
        vLLM gets these further arguments, both in trials and in `launch/vllm.sh`. An argument that would change the
        layout is refused.
      run.command: >-
        With `run.engine=command`, this command is timed. For a static batch, it runs once on each node and prints its
        latencies. Under traffic, it must start an OpenAI-compatible server on `{port}`.
      benchmark.input_len: Every prompt has this many tokens, unless a trace gives the lengths.
      benchmark.output_len: Every request generates exactly this many tokens, unless a trace gives the lengths.

  - title: A static batch
    table: keys
    under: search_config.inference_settings
    meanings:
      run.max_latency_ms: A whole batch may take this many milliseconds, from its prompts to its last token.
      benchmark.batch_sizes: >-
        The search tries these batch sizes. `auto` is 1, 2, 3, 4, 6, 8, 12 and so on up to 1,024, as far as they fit.
      benchmark.beam_width: >-
        A value above 1 runs a beam search with this many beams. `topk` and `topp` then do not apply.
      benchmark.topk: >-
        Sampling chooses among this many of the likeliest tokens. 1 is greedy, and 0 sets no limit. If `topk` and `topp`
        are both 0, decoding is greedy too.
      benchmark.topp: Sampling chooses among the likeliest tokens that add up to this probability. 0 sets no limit.
      run.latency_pattern: >-
        This pattern finds a batch's latency in the output of `run.command`. The default reads `latency_ms: 412.5
        first_token_ms: 96.1 step: 3`, where the last two are optional. The groups are `ms` or `seconds`,
        `first_token_ms` and `step`.
      run.peak_memory_pattern: >-
        This pattern finds a GPU's peak memory in the output of `run.command`. The default reads `peak_memory_gib:
        41.2`.
      run.layout_pattern: >-
        This pattern finds the layout that really ran in the output of `run.command`. The default reads `layout: tp=2
        bs=16`.

  - title: Serving under traffic
    table: keys
    under: search_config.inference_settings
    intro: >-
      Any of the first six keys turns this search on, in place of the search for a static batch. Give at most one of
      `request_rate`, `concurrency` and `trace`. With only limits, the search looks for the single replica with the most
      output tokens per second per GPU, and gives it one user for each of its sequences.
    meanings:
      traffic.request_rate: >-
        This many requests arrive each second, as a Poisson process. The winner is the deployment with the fewest GPUs
        that meets the limits.
      traffic.concurrency: >-
        This many users each send a request as soon as their last one is answered. The winner has the most output tokens
        per second per GPU.
      traffic.trace: >-
        The requests come from this [trace file](#trace-files). The winner is the deployment with the fewest GPUs that
        meets the limits.
      run.max_ttft_ms: The time to the first token (TTFT) may be at most this many milliseconds.
      run.max_tpot_ms: >-
        The time per output token (TPOT) may be at most this many milliseconds. A request's TPOT is the mean over its
        tokens after the first.
      run.percentile: This percentage of the requests must meet the limits.
      run.expert_parallel_sizes: >-
        The search tries these expert-parallel sizes. EP is either 1 or all the ranks of a stage. Attention is then
        split by TP, or is data-parallel over EP / TP ranks, and `auto` tries both extremes.
      run.replicas: The deployment has this many replicas. `auto` is the fewest that meet the limits.
      run.max_num_seqs: >-
        Each data-parallel rank runs at most this many sequences at once. `auto` is as many as its KV cache holds, up to
        1,024, or fewer if the limit on TPOT requires it.
      run.max_num_batched_tokens: >-
        One scheduler step processes at most this many tokens. `auto` tries 512, 2,048, 8,192 and 16,384, as far as a
        step fills them. A model that cannot split an image across steps, such as Gemma 3, gets at least 8,192.
      run.max_model_len: >-
        The server accepts requests of up to this many tokens. `auto` is the model's full context length. The KV cache
        must hold one such request, so a lower value can save GPUs.
      run.kv_cache_dtype: >-
        The KV cache has this type. `auto` is `data_type`, unless the checkpoint asks for fp8, which needs an Ampere GPU
        or later.
      run.load_generator: This command sends the traffic in a trial. Set it if vLLM is installed in another environment.
      traffic.num_requests: A trial measures this many requests. `auto` is about two minutes of traffic.

  - title: Experiment trackers
    table: keys
    meanings:
      wandb.enable: >-
        If this is true, the search is logged to Weights & Biases as one run, with a step for each trial. It needs `pip
        install -e '.[wandb]'`. `WANDB_MODE=offline` works.
      wandb.project: The run goes to this project, or by default to `hpsearch`.
      wandb.api_key_file: The API key is read from this file. You can also log in as usual.
      mlflow.enable: >-
        If this is true, the search is logged to MLflow as one run, with a nested run for each trial. It needs `pip
        install -e '.[mlflow]'`.
      mlflow.experiment: The run goes to this experiment, or by default to `hpsearch`.
      mlflow.tracking_uri: >-
        The run goes to this tracking server or store. By default, it is `MLFLOW_TRACKING_URI`, or else
        `trackers/mlflow.db` in the results folder.

  - title: Card files
    table: keys
    under: hardware
    intro: >-
      These are the keys of a file in `conf/hardware/`. On the command line, each one replaces the chosen card's value,
      as in `hardware.network_gbps_per_node=400`. The defaults below apply only where the card's file lacks the key. A
      file can start from another card with `like: h100`.
    meanings:
      name: >-
        The card is shown under this name. Without a `pattern`, a GPU matches the file if the name that its driver
        reports contains this one.
      pattern: A GPU matches the file if this regular expression matches the name that its driver reports.
      kind: The device is a GPU (`cuda`), a CPU core or a TPU core. Only your own command runs on a TPU.
      fitted: >-
        This is true if the efficiencies were fitted to real runs on this card or a close relative. Otherwise a plan
        says that they are assumed.
      memory_gb: The card is sold with this many GB of memory.
      usable_memory: A process can use this many GiB for each GB that is sold.
      stored_with_reported_memory: >-
        If this is true, stored trials identify the card by the memory that its driver reports. That keeps trials valid
        that were stored before the card had a file.
      context_gib: The CUDA context, library workspaces and NCCL buffers take this many GiB outside the allocator.
      peak_tflops: >-
        The card has this dense peak in TFLOP/s for each format, as in `{bf16: 989, fp8: 1979}`. A format that is not
        listed is not supported.
      peak_is_known: Set this to false if `peak_tflops` is only an estimate to plan with. MFU is then left empty.
      memory_gb_per_s: The card's memory has this peak bandwidth, in GB/s.
      multiprocessors: The card has this many streaming multiprocessors.
      flash_attention: The card can run flash attention if this is true.
      matmul_efficiency: Very large matrix multiplications reach this fraction of the peak.
      fp8_efficiency: >-
        `matmul_efficiency` is multiplied by this factor in fp8.
      mxfp8_efficiency: >-
        `matmul_efficiency` is multiplied by this factor in mxfp8.
      nvfp4_efficiency: >-
        `matmul_efficiency` is multiplied by this factor in nvfp4.
      matmul_ramp: A matrix multiplication with this inner dimension runs at half the rate of a very large one.
      attention_efficiency: FlashAttention 2 reaches this fraction of the peak on long sequences.
      vendor_attention_efficiency: >-
        The vendor's own attention kernels reach this fraction of the peak, where they are faster than FlashAttention 2.
      memory_efficiency: Memory-bound kernels reach this fraction of the memory bandwidth.
      kernel_latency_us: Each kernel has this fixed latency on the GPU, in microseconds.
      gpus_per_node: >-
        Nodes with this card always have this many GPUs. It replaces the default of `train_settings.gpus_per_node`.
      domain_size: >-
        The fast links, such as NVLink, join this many GPUs. `null` means the GPUs of one node, and a GB200 rack has 72.
      is_mesh: >-
        If this is true, each pair of GPUs has its own link instead of a switch. A group of n among eight GPUs then gets
        (n - 1) / 7 of the bandwidth.
      link_gb_per_s: Large collectives reach this bus bandwidth over the fast links, in GB/s.
      link_latency_us: Each hop over the fast links takes this many microseconds.
      all_to_all_efficiency: NCCL's all-to-all between experts reaches this multiple of `link_gb_per_s`.
      flex_efficiency: DeepEP and HybridEP reach this multiple of `link_gb_per_s`.
      bridge_size: An NVLink bridge joins this many neighbouring PCIe cards.
      bridge_gb_per_s: Collectives within one bridge reach this bus bandwidth, in GB/s.
      network_gbps_per_node: Each node has this much network bandwidth, in gigabits per second.
      network_efficiency: Collectives reach this fraction of the network's bandwidth.
      network_latency_us: Each hop over the network takes this many microseconds.

  - title: Trainer profiles
    table: keys
    under: engine.traits
    intro: >-
      These are the keys of a file in `conf/trainer/`, which tells the cost model how a trainer behaves. On the command
      line, each one replaces the chosen profile's value. The defaults below apply only where the profile's file lacks
      the key. A file can start from another profile with `like: megatron`.
    meanings:
      name: The trainer is shown under this name.
      frameworks: The `framework` column of a layouts file selects this profile by any of these names.
      since: The profile applies from this value of a layouts file's `version` column on.
      usual: These values fill the empty cells of a layouts file, by column.
      usual_with_experts: For a model with experts, these values override those of `usual`.
      fitted: This is true if the profile has been compared with real runs on GPUs.
      traced: This is true if the profile's memory has been compared with traces of the trainer.
      precisions: The trainer supports these precisions.
      numerics: The trainer supports these keys of [Numerics and routing](#numerics-and-routing).
      zero_stages: The trainer supports these ZeRO stages.
      pipeline_zero_stages: The trainer supports these ZeRO stages together with pipeline parallelism.
      context_parallel: The trainer supports context parallelism.
      expert_parallel: The trainer supports expert parallelism.
      folds_experts: The trainer can give experts another tensor-parallel size (ETP) than attention.
      flex_dispatchers: The trainer supports DeepEP and HybridEP.
      zero_groups: The trainer can shard within groups of replicas.
      recomputes_modules: The trainer can recompute single modules of a layer.
      splits_backward: >-
        The trainer can compute input gradients and weight gradients separately, as zero-bubble schedules need.
      usual_graphs: The search tries CUDA graphs of this kind.
      multi_token_prediction: The trainer trains a model's layers for multi-token prediction.
      copies_kv_heads: The trainer accepts a TP that is a multiple of the number of KV heads, by copying them.
      cuts_stages_by_cost: The trainer balances pipeline stages by their work instead of their number of layers.
      vocab_multiple: Each rank's part of the vocabulary is padded to a multiple of this number.
      fused: >-
        The trainer has fused kernels for these operations. Setting `loss` on the command line also lowers the four
        sizes per logit below, unless you set them too.
      tf32: The trainer runs fp32 matrix multiplications on tensor cores.
      vendor_attention: The trainer uses the vendor's attention kernels instead of FlashAttention 2.
      attention_on_any_card: >-
        Where flash attention cannot run, the trainer has a similar kernel that copies the KV heads.
      flexible_attention: >-
        The trainer's flash attention kernel supports windows, sinks, a position bias, a soft cap, and values that are
        narrower than the keys.
      routes_own_tokens: Each TP rank sends its own tokens to the experts, and they are gathered only there.
      pads_samples: >-
        The trainer pads samples only to the longest one in their micro-batch, where their lengths are known.
      dropout: The trainer applies dropout in the families that have it.
      keeps_gathered_inputs: >-
        Under sequence parallelism, the trainer saves gathered inputs for the backward pass instead of gathering them
        again.
      recompute_stops_early: Recomputation skips a layer's last matrix multiplication, whose output no gradient needs.
      loss_traffic_bytes: The loss reads and writes this many bytes per logit, over the forward and backward passes.
      loss_saved_bytes: The loss saves this many bytes per logit for the backward pass.
      loss_peak_bytes: The loss holds this many bytes per logit at its peak.
      sharded_loss_peak_bytes: Under TP, the loss holds this many bytes per logit at its peak.
      fp32_gradients: >-
        Gradients are accumulated in fp32 under these precisions. On the command line, `true` means both 16-bit formats
        and `false` means neither.
      keeps_logits: >-
        SFT, DPO and GRPO keep all logits at once, instead of working on one tile at a time as recent TRL does.
      holds_whole_gradients: Under FSDP, the trainer keeps unsharded gradients between micro-batches.
      gradient_buffers: Gradients live in buffers that are never freed.
      always_copies_weights: The trainer keeps a working copy beside the master weights even when it trains in fp32.
      optimizer_holds_master_weights: >-
        The optimizer keeps fp32 master weights beside a 16-bit model, instead of the model itself being in fp32.
      widens_sharded_weights: Sharded weights are cast to fp32 even if they were loaded in 16 bits.
      spare_bytes: >-
        Further copies of weights or gradients, which ZeRO 1 does not shard, take this many bytes per parameter.
      half_master_weights: >-
        Under bf16, the trainer stores only the 16 bits of each master weight that the working copy lacks.
      widens_gradients: The trainer copies 16-bit gradients to fp32 for the optimizer.
      gpipe_when_short: >-
        With fewer micro-batches than stages, the trainer runs all forward passes before any backward pass.
      frees_stage_outputs: A pipeline stage frees its outputs once it has sent them.
      fragmentation: Fragmentation wastes this fraction of the memory that is allocated and freed during a step.
      allocator_cache: >-
        While there is room, the allocator caches this fraction of the memory that is allocated and freed during a step.
      allocator_cache_of_state: >-
        While there is room, the allocator also caches this fraction of the size of the weights, gradients and optimizer
        state.
      matmul_speed: Matrix multiplications run at this fraction of the speed of the card's best kernels.
      attention_speed: Attention runs at this fraction of the speed of the card's best kernels.
      pointwise_speed: Memory-bound operations run at this fraction of the speed of the card's best kernels.
      expert_speed: The experts' grouped matrix multiplications run at this fraction of the speed of plain ones.
      network_speed: The trainer reaches this fraction of the network's usable bandwidth.
      scan_passes: A fused scan, as in Mamba-2, takes as long as moving its output through memory this many times.
      optimizer_traffic_bytes: The optimizer reads and writes this many bytes per parameter in each step.
      host_us_per_kernel: The host takes this many microseconds to launch a kernel.
      host_us_per_collective: The host takes this many microseconds to launch a collective.
      host_us_per_send: The host takes this many microseconds for a transfer between pipeline stages.
      host_us_per_step: The host takes this many microseconds per layer once in each step, apart from the micro-batches.
      host_us_per_expert: >-
        The host takes this many microseconds for each matrix multiplication of each expert in a grouped call.
      host_us_per_routing: >-
        The host takes this many microseconds for a pass through an expert layer, apart from launching its kernels.
      host_share_in_graphs: This fraction of the host's time remains when a layer's CUDA graph is replayed.
      splits_sends: TP ranks that hold the same activations each send only a part of them to the next stage.
      reduces_in_fp32: Gradients are reduced across ranks in fp32.
      tp_overlap: Computation can hide this fraction of the tensor-parallel communication.
      cp_overlap: Computation can hide this fraction of the context-parallel communication.
      pp_overlap: Computation can hide this fraction of the pipeline's communication.
      dp_overlap: Computation can hide this fraction of the data-parallel communication.
      tp_overlap_when_on: >-
        This fraction is hidden instead when the knob `tp_overlap` is on. 0 means that the trainer lacks the knob.
      dp_overlap_when_on: >-
        This fraction is hidden instead when the knob `dp_overlap` is on. 0 means that the trainer lacks the knob.
      ep_overlap_when_on: >-
        This fraction of the expert-parallel communication is hidden when the knob `ep_overlap` is on. 0 means that the
        trainer lacks the knob.
      dp_overlaps_pipeline: Set this to false if a pipeline reduces its gradients only after its last backward pass.

  - title: Keys without effect
    table: unused keys
    intro: >-
      These keys of bignlp-hp-tool are accepted so that its files work unchanged, and a note says that they have no
      effect. The top-level ones can still be used in interpolations, where they are `.` if they are left as `???`.
