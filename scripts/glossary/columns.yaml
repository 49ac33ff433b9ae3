# What each CSV column means, for docs/reference.md. scripts/reference.py adds the files that have it.
# Each section names the `table` of that script which it describes.
title: Columns
intro: >-
  The first sections describe the CSV files that a search or a plan writes. The last three describe the input and the
  output of `action=predict`, and request traces.
sections:
  - title: Files
    table: files
    intro: >-
      The tables below name each file as this one does, without its node count and `.csv`. Summaries and failures are in
      `final_result/`, and the other files are directly in the results folder. A cell is empty where its column does not
      apply. Text that a spreadsheet would run as a formula gets a leading `'`.
    meanings:
      final_summary: >-
        `final_summary_<N>nodes.csv` ranks the training layouts, and row 1 is the one to launch. It also has a column
        for each of your `extra_knobs`.
      failed_jobs: >-
        `failed_jobs_<N>nodes.csv` lists the training layouts that were tried but not ranked.
      candidates: >-
        `candidates.csv` lists the training layouts that were considered, with their predictions. A value that you
        listed always appears, and the file is written even when nothing fits. A very large plan leaves out layouts that
        cannot win.
      scaling: >-
        `scaling.csv` has the best layout for each card and node count that `action=plan` compared.
      inference_summary: >-
        `inference_summary.csv` ranks the layouts for a static batch, and row 1 is the one to serve. Its first five
        columns are those of bignlp-hp-tool.
      inference_failed_jobs: >-
        `inference_failed_jobs.csv` lists the layouts for a static batch whose trials failed.
      inference_candidates: >-
        `inference_candidates.csv` lists every layout that was considered for a static batch, with its prediction or the
        reason why it was refused.
      serving_summary: >-
        `serving_summary.csv` ranks the deployments under traffic, and row 1 is the one to start.
      serving_failed_jobs: >-
        `serving_failed_jobs.csv` lists the deployments whose trials failed.
      serving_candidates: >-
        `serving_candidates.csv` has each layout's best deployment and its neighbours, or the reason why the layout was
        refused.

  - title: The layout
    table: columns
    meanings:
      Config Name: >-
        This name identifies the model and the layout. It uses the knobs' short names, and a trial's log folder has the
        same name. The name of your own job's layout ends in `_baseline`.
      TP: Tensor parallelism splits each layer over this many GPUs.
      PP: The pipeline has this many stages.
      DP: The job has this many data-parallel replicas. The cell is empty where the number would be fractional.
      VP: Each pipeline stage holds this many chunks of layers. 1 means no interleaving.
      CP: Context parallelism splits each sequence over this many GPUs.
      EP: The experts are spread over this many groups of GPUs.
      ETP: Each expert is split over this many GPUs.
      MBS: A micro-batch has this many sequences.
      Act Ckpt Layers: This many layers at the start of each chunk are recomputed whole.
      ZeRO Stage: The layout uses this ZeRO stage (see `zero_stages`).
      ZeRO Group: ZeRO shards within groups of this many replicas. 0 means all of them.
      Stage Layers: The PP x VP chunks have these numbers of layers, in model order, as in `7/8/8/7`.
      Sequence Parallel: >-
        This is true if the layout uses sequence parallelism. It is on with TP, unless TP does not divide the sequence
        length.
      Offload: >-
        1 keeps the optimizer state in host memory, and 2 also keeps the weights there.
      Rollout Chunk: Each PPO rank generates this many sequences at once.
      Schedule: The pipeline uses this schedule.
      Dispatcher: Tokens reach their experts through this dispatcher.
      Recompute Modules: Every layer recomputes these modules, which are joined by `+`.
      CUDA Graphs: CUDA graphs capture this part of the step (see `cuda_graphs`).
      TP Overlap: This is true if tensor-parallel communication overlaps with computation.
      DP Overlap: This is true if data-parallel communication overlaps with computation.
      EP Overlap: This is true if expert-parallel communication overlaps with computation.
      BS: The static batch has this many prompts.
      Attention DP: Attention is data-parallel over this many ranks of a replica.
      Replicas: The deployment has this many replicas.
      Max Num Seqs: Each data-parallel rank runs at most this many sequences at once. It is vLLM's `--max-num-seqs`.
      Max Num Batched Tokens: >-
        One scheduler step processes at most this many tokens. It is vLLM's `--max-num-batched-tokens`.

  - title: The job
    table: columns
    meanings:
      Model Name: The model belongs to this family.
      Model Size: The model has this many billion parameters.
      Num Layers: The model has this many layers.
      Hidden Size: The hidden states have this width.
      FFN Hidden Size: The feed-forward network has this inner width.
      Seq Length: A training sequence has this many tokens.
      GBS: The global batch has this many sequences.
      Precision: The model trains in this precision.
      Training Tokens: The whole run trains on this many tokens.
      Hardware: The row is for this value of the key `hardware`.
      Device: The job runs on a GPU of this name. A measured row has the name that NVML reported during the trial.
      Nodes: The job, or for inference one replica, uses this many nodes.
      GPUs per Node: Each node has this many GPUs.
      GPUs: The row uses this many GPUs in all. Under traffic, that is TP x PP x Attention DP x Replicas.
      Predicted For: The predictions are for this trainer.
      Input Length: Each prompt has this many tokens.
      Output Length: Each request generates this many tokens.
      Data Type: The KV cache and the weights that are not quantised have this type.
      Engine: The search was run with this `run.engine`.

  - title: Rank and confidence
    table: columns
    intro: >-
      A training layout is not ranked if any of its runs ran out of memory, diverged or leaked memory, or if its last
      run crashed. In a predicted ranking, row 1 has a `Fit Probability` of at least 0.9 if any layout does, unless it
      is your own layout. Row 1 may therefore differ from the first row of `candidates.csv`.
    meanings:
      Rank: >-
        The best row has rank 1. For inference and serving, the rows that meet the limits come first. The others follow
        without a rank, starting with the one that comes closest.
      Source: >-
        The row's figures come from this [source](#values-of-source). One ranking has one source, except for rows that
        your own logs measured.
      Status: The layout has this [status](#values-of-status).
      Reason: This says why the layout does not fit or is invalid. In `scaling.csv`, it says why no layout fits.
      Error Message: This says why the trial failed or was not ranked.
      Runs: The row's time comes from this many trials.
      Confirmed: This is true if the layout has had two runs that agree, one of them long.
      Tied With Best: This is true if the difference from row 1 lies within the error bars.
      Extrapolated: This is true if the time was extrapolated from shortened steps, and no whole step was run.
      Fit Probability: >-
        The layout fits in GPU memory with this probability, from 0 to 1. Only a predicted ranking has this column.
      Baseline: >-
        This is true in the row of your own job's layout. Only a search that starts from your job has this column.
      Speedup: >-
        Your own layout's time per step is this multiple of the row's. Only a search that starts from your job has this
        column.

  - title: Training speed
    table: columns
    intro: >-
      `Tokens per Second`, `Days to Train` and the FLOP columns assume plain training on sequences of full length. For
      other workloads, compare `Time per Step`. For T5 and mT5, only the encoder's tokens are counted.
    meanings:
      Time per Step: >-
        One optimizer step over the whole global batch takes this many seconds. A measured time is the mean of the runs'
        steady steps. A profiled time is composed from timed slices, and any other is predicted.
      Time per Step Std: The timed steps have this standard deviation, in seconds.
      Time per Step Error: >-
        The 95% confidence interval of `Time per Step` reaches this many seconds to each side. It comes from the spread
        between runs, so it is empty until some layout has run twice.
      Time per Step Low: >-
        The 80% interval of the predicted step time starts at this many seconds. Only a predicted ranking has this
        column.
      Time per Step High: >-
        The 80% interval of the predicted step time ends at this many seconds. Only a predicted ranking has this column.
      Timed Steps: This many steps were timed.
      Predicted Time per Step: The cost model predicts this many seconds for a step, whatever was measured.
      Samples per Second: The whole job trains on this many samples each second.
      Tokens per Second: The whole job trains on this many tokens each second.
      Model TFLOPS / GPU: >-
        Each GPU does this many TFLOP/s of the model's matrix multiplications, forward and backward. Attention counts in
        full rather than as its causal half, and recomputation does not count.
      Model TFLOPS Aggregate: All GPUs together do this many TFLOP/s, counted in the same way.
      MFU: >-
        `Model TFLOPS / GPU` is this fraction of the card's dense peak. The cell is empty if the peak is not known.
      Causal MFU: >-
        This is the MFU without the attention scores that a causal mask, a window or a chunk hides. The terminal shows
        this one.

  - title: Memory and GPU readings
    table: columns
    meanings:
      Peak Memory GiB: >-
        The fullest GPU needs this many GiB, for tensors, allocator overhead and the CUDA context. The figure is
        predicted in a profiled or predicted row. It is empty if your command reports no memory.
      Peak Allocated GiB: The tensors alone take this many GiB. In a traced row, this is the part that was observed.
      Predicted Peak Memory GiB: The cost model predicts this many GiB for the fullest GPU, whatever was measured.
      Predicted KV Cache GiB: The KV cache is predicted to need this many GiB on a GPU.
      Cache Admits: One rank's KV cache holds this many requests at their full length.
      GPU Utilization %: NVML reported this mean utilisation while steps were timed, in percent.
      GPU Power W: NVML reported this mean power draw while steps were timed, in watts.
      GPU Temperature C: NVML reported this highest temperature while steps were timed, in degrees Celsius.

  - title: Duration and cost
    table: columns
    intro: >-
      A file has its cost columns only if you set `prices`, and they are in the currency of those prices. A cost counts
      the GPUs that run. It leaves out downtime, time in a queue, storage, and the idle GPUs of a rented node. For CPU
      ranks, the GPU-hours are core-hours.
    meanings:
      Days to Train: Training on `num_tokens_in_b` takes this many days, without evaluation, saving or failures.
      Days Low: The 80% interval of `Days to Train` starts at this many days.
      Days High: The 80% interval of `Days to Train` ends at this many days.
      GPU Hours: Training on `num_tokens_in_b` takes this many GPU-hours.
      Cost: >-
        The whole run costs this much. In the summary of an SFT, DPO, GRPO or PPO search, it is the cost of a million
        samples.
      Cost Low: The 80% interval of `Cost` starts at this amount.
      Cost High: The 80% interval of `Cost` ends at this amount.
      Search GPU Hours: A measured search on this hardware would take about this many GPU-hours.
      Search Cost: A measured search on this hardware would cost about this much.
      Cost per Million Tokens: >-
        A million output tokens cost this much, their prompts included. Under a request rate, idle time is paid for too.

  - title: Inference and serving speed
    table: columns
    meanings:
      Meets Limit: >-
        This is true if the row meets `max_latency_ms`. Under traffic, it must meet the limits on TTFT and TPOT, and
        keep up with the requests.
      Predicted Meets Limit: This is true if the simulation says that the deployment meets the limits.
      Held Back By: The deployment misses these limits, which are any of `throughput`, `max_ttft_ms` and `max_tpot_ms`.
      Frontier: This is true if no other row has both a lower latency and a higher throughput.
      Latency [ms]: >-
        A whole static batch takes this many milliseconds. Under traffic, it is the mean time of a whole request.
      Latency Std [ms]: The timed batches have this standard deviation, in milliseconds.
      Latency Error [ms]: >-
        The 95% confidence interval of the latency reaches this many milliseconds to each side. It is empty until some
        layout has run twice.
      Timed Batches: This many batches were timed.
      Predicted Latency [ms]: The cost model predicts this many milliseconds for a batch, whatever was measured.
      Throughput per GPU [samples/sec/gpu]: >-
        Each GPU serves this many samples a second, which is BS / latency / (TP x PP).
      Predicted Throughput per GPU [samples/sec/gpu]: The cost model predicts this many samples a second for each GPU.
      Tokens per Second per GPU: Each GPU generates this many output tokens a second.
      Time to First Token [ms]: >-
        The whole batch has its first token after this many milliseconds. The cell is empty if the engine does not
        report it.
      Time per Token [ms]: >-
        Each further token takes this many milliseconds. The cell is empty if the engine does not report the first
        token's time.
      Percentile: TTFT and TPOT are given at this percentile of the requests.
      TTFT [ms]: The first token takes this many milliseconds, at that percentile. A measured row shows its worst run.
      TPOT [ms]: >-
        Each further token takes this many milliseconds, at that percentile. A measured row shows its worst run.
      Predicted TTFT [ms]: The simulation gives this TTFT in milliseconds, whatever was measured.
      Predicted TPOT [ms]: The simulation gives this TPOT in milliseconds, whatever was measured.
      Requests per Second: >-
        The whole deployment answers this many requests a second under this traffic. It is not the most that the
        deployment could answer.
      Output Tokens per Second per GPU: Each GPU generates this many tokens a second under this traffic.
      Predicted Output Tokens per Second per GPU: >-
        The simulation gives this many tokens a second for each GPU, whatever was measured.
      Output Tokens per Second per User: One user receives this many tokens a second, which is the reciprocal of TPOT.

  - title: Values of Source
    table: sources
    meanings:
      measured: The time and the memory were measured by running the layout on all its ranks.
      profiled: Computation was timed on one GPU of the target's kind. Communication and memory are predicted.
      traced: Tensor memory was observed on fake tensors, at full size. The time is predicted.
      predicted: Nothing was run. The time and the memory are both predicted.

  - title: Values of Status
    table: statuses
    intro: A file of candidates uses only `ok`, `oom` and `invalid`.
    meanings:
      ok: The layout is valid and is predicted to fit.
      oom: >-
        The GPU ran out of memory, or a trace showed that it would. A candidate has this status if it is predicted not
        to fit, `memory_headroom` included.
      invalid: >-
        A candidate breaks a rule of the model or the trainer. A failed job ran, but is predicted not to fit, and the
        trainer seems to have ignored one of its knobs; its timing is kept.
      no_headroom: >-
        The layout ran, but left less than `memory_headroom` free. Its timing is kept. In a predicted ranking, the
        layout is faster than row 1 but less sure to fit.
      pruned: The layout was clearly slower than the best so far, so its trial was stopped early. Its timing is kept.
      diverged: A loss on some rank was not finite, or the trainer raised an error about such a loss.
      memory_growth: Memory grew fast enough that a long job would run out. The timing is kept.
      host_oom: The host ran out of memory, and a rank failed or was killed.
      timeout: The trial exceeded `max_minutes_per_run`, or made no progress for `trials.stall_seconds`.
      error: >-
        The trial failed in another way, or a fault of the cluster outlasted its retries. `Error Message` has the cause.

  - title: Layouts files
    table: layouts
    intro: >-
      `action=predict` reads one run from each row of the CSV that `layouts` names. A file with the column `input_len`
      has serving rows, and any other has training rows. A CSV of `observations` has training rows with what was
      measured, and cannot describe fine-tuning. Columns that are not listed here are ignored.


      The file may be as a spreadsheet saved it. The delimiter can be `,`, `;`, a tab or `|`. A BOM, title lines, blank
      lines, any letter case in the header, and cells such as `TRUE`, `8.0` or `51,200` are accepted. A row that cannot
      be read is `invalid`, and the other rows are still predicted. In a training row, an empty cell first takes the
      `usual` value of the trainer's profile, if it has one that the layout allows, and otherwise the value that is
      given here.
    meanings:
      gpu: The run used this card, named as its driver or its file in `conf/hardware/` names it.
      gpu_memory_gb: >-
        The card has this many GB. By default, it is the size in the card's name, or else that of its largest variant.
      inter_node_gbps_per_node: >-
        Each node has this many gigabits per second of network bandwidth. The default comes from the card's file.
      num_nodes: The run used this many nodes.
      gpus_per_node: Each node has this many GPUs. A serving row defaults to the card's node size, or else to 8.
      num_gpus: >-
        The run used this many GPUs. A training row defaults to all GPUs of its nodes, and may have fewer only on a
        single node. In a serving row, it must equal `tp` x `pp` x `attention_dp`.
      framework: >-
        The run used this trainer, which selects its profile. An empty or unknown name gets the generic profile.
      version: The trainer had this version. The default is the framework's oldest profile.
      engine: The run used this server, which is `vllm` (the default), `sglang` or `trtllm`.
      hf_config: >-
        The model is read from this config.json, whose path starts at the CSV's folder. Without it, `num_layers`,
        `hidden_size` and `num_heads` are required.
      family: >-
        The model belongs to this family, which is `gpt` (the default), `deepseek` or a value of the key `architecture`.
        Any other dense model is treated as `llama` if `gated_mlp` is true, and else as `gpt`. Any other model with
        experts is treated as `mixtral`, `glm4_moe` or `deepseek_v3`. `predicted_reason` then says so.
      num_layers: The model has this many layers. For T5, it counts the layers of one stack.
      hidden_size: The hidden states have this width.
      ffn_hidden_size: The feed-forward network has this inner width. The default follows the family's proportions.
      num_heads: Attention has this many query heads.
      num_kv_heads: Attention has this many key and value heads. The default is `num_heads`.
      head_dim: Each head has this width. The default is `hidden_size / num_heads`, unless the family fixes it.
      vocab_size: The vocabulary has this many tokens. The default is the family's.
      tied_embeddings: This is true if the head shares the embedding's weights. The default is the family's.
      gated_mlp: This is true if the MLP is gated, as with SwiGLU. The default is the family's.
      num_experts: Each expert layer has this many routed experts. The default is the family's.
      experts_per_token: Each token goes to this many experts. The default is the family's.
      moe_ffn_hidden_size: Each expert has this inner width. `ffn_hidden_size` is then the width of the dense layers.
      num_moe_layers: This many layers have experts, and the dense layers come first. The default is the family's.
      shared_expert_ffn_size: The shared experts have this inner width in total. The default is the family's.
      mtp_layers: >-
        The model has this many layers for multi-token prediction. The default is the number in `hf_config`, or else 0.
      q_lora_rank: Latent attention compresses the queries to this width. The default is the family's.
      kv_lora_rank: Latent attention compresses the keys and values to this width. The default is the family's.
      qk_nope_head_dim: >-
        In latent attention, the part of a head without rotary positions has this width. The default is the family's.
      qk_rope_head_dim: >-
        In latent attention, the part of a head with rotary positions has this width. The default is the family's.
      v_head_dim: In latent attention, a head's values have this width. The default is the family's.
      seq_length: A sequence has this many tokens.
      decoder_seq_length: T5's decoder gets this many tokens. The default is a quarter of `seq_length`.
      global_batch_size: The global batch has this many sequences.
      task: The run was `pretrain` (the default), `sft` or `lora`.
      precision: >-
        A training row takes the values of the key `precision`, and defaults to bf16 if the card has it. A serving row
        takes `fp32`, `bf16`, `fp16`, `fp8`, `fp4`, `nvfp4`, `mxfp4`, `int4`, `awq` or `gptq`, and defaults to how
        `hf_config` stores the weights. In four bits, the attention of a model with experts stays in 16 bits.
      flash_attention: This is true if the run used flash attention. By default, it did if the card supports it.
      fp8_recipe: The run used this value of the key `fp8_recipe`.
      gradient_precision: The run used this value of the key `gradient_precision`.
      optimizer_precision: The run used this value of the key `optimizer_precision`.
      precision_aware_optimizer: The run used this value of the key `precision_aware_optimizer`.
      expert_capacity: The run used this value of the key `expert_capacity`.
      routing: >-
        Routing was `natural` (the default), `balanced`, `forced` or `forced_balance`, or `capacity_drop`, which is
        balanced with an `expert_capacity` of 1. The profiles of benchmark recipes default to `balanced`.
      routing_imbalance: The run had this value of the key `routing_imbalance`.
      tp: Each layer was split over this many GPUs. The default is 1, or in a serving row what `num_gpus` leaves.
      pp: The pipeline had this many stages. The default is 1.
      dp: The run had this many data-parallel replicas. By default, they fill the remaining GPUs.
      vp: Each stage held this many chunks. The default is 1.
      cp: Each sequence was split over this many GPUs. The default is 1.
      ep: The experts were spread over this many groups of GPUs. The default is 1.
      etp: >-
        Each expert was split over this many GPUs. The default is `tp` where that is valid, or 1 with DeepEP and
        HybridEP.
      mbs: A micro-batch had this many sequences.
      act_ckpt: Activation checkpointing was `none` (the default), `selective`, `full`, or a number of layers.
      recompute_modules: >-
        Every layer recomputed these modules, named as for the key `recompute_modules`. The default is `none`.
      zero_stage: The run used this ZeRO stage. The default is 0.
      zero_group: ZeRO sharded within groups of this many replicas. The default is 0, which means all of them.
      sequence_parallel: This is true if the run used sequence parallelism. By default, it is on with TP.
      schedule: The pipeline used this value of the key `pipeline_schedules`. The default is `1f1b`.
      dispatcher: The run used this value of the key `dispatchers`. The default is `alltoall`.
      cuda_graphs: >-
        The run used this value of the key `cuda_graphs`, or these Megatron modules, as in `attn+moe_router`. The
        default is `none`.
      tp_overlap: This is true if TP communication was overlapped. The default is false.
      dp_overlap: This is true if DP communication was overlapped. The default is false.
      ep_overlap: This is true if EP communication was overlapped. The default is false.
      input_len: A prompt had this many tokens.
      output_len: A request generated this many tokens.
      range_ratio: >-
        Lengths were drawn from between this fraction of their stated value and all of it. The default is 0.8 with
        `concurrency`, and otherwise 1.
      concurrency: >-
        This many users sent requests. They all start at once and each sends ten requests, so the mean TTFT is higher
        than in a steady state. A row needs either this column or `request_rate`.
      request_rate: This many requests arrived each second. `inf` means an offline run.
      attention_dp: Attention was data-parallel over this many ranks. The default is 1.
      moe_ep: >-
        The experts were spread over this many groups of GPUs. The default is what `moe_tp` leaves of `tp` x
        `attention_dp`, or else 1.
      moe_tp: Each expert was split over this many GPUs. `moe_tp` x `moe_ep` must equal `tp` x `attention_dp`.
      kv_cache_dtype: >-
        The KV cache was in `fp8`, or `auto` for the type of the activations. The default is `fp8` for weights in fp8 or
        fp4, and otherwise `auto`.
      max_num_seqs: >-
        The server ran at most this many sequences at once. The default comes from the engine's file in `conf/server/`.
      max_num_batched_tokens: >-
        A step processed at most this many tokens. The default comes from the engine's file in `conf/server/`.
      step_time_s: >-
        One optimizer step took this many seconds. An observation needs this column, `peak_memory_gib` or `status`.
      status: The run was `ok` (the default) or ran out of memory (`oom`).
      peak_memory_gib: The run's peak memory was this many GiB. It is used only together with `peak_memory_kind`.
      peak_memory_kind: That peak is the memory that torch reports as `allocated` or as `reserved`.

  - title: Predictions
    table: predictions
    intro: >-
      `action=predict` writes the rows of its input to `output` in the same order, with these columns added.
    meanings:
      predicted_status: The row is `ok`, `oom` or `invalid`. No memory headroom is required here.
      predicted_reason: This says why the row is not `ok`, or what had to be approximated.
      predicted_step_time_s: One optimizer step takes this many seconds.
      predicted_step_time_low_s: >-
        The 80% interval of the step time starts at this many seconds. The interval is wider for an unknown trainer or
        card, and `observations` narrow it.
      predicted_step_time_high_s: The 80% interval of the step time ends at this many seconds.
      predicted_peak_memory_gib: The fullest GPU needs this many GiB in all.
      predicted_allocated_gib: torch would report this many GiB as allocated.
      predicted_reserved_gib: torch would report this many GiB as reserved.
      predicted_fit_probability: The layout fits in GPU memory with this probability, from 0 to 1.
      predicted_profile: The prediction used this trainer profile.
      predicted_layout: >-
        The prediction is for this layout, which includes the values that were filled in for empty cells.
      predicted_ttft_ms: >-
        The first token takes this many milliseconds on average. The cell is empty for an offline or overloaded run.
      predicted_tpot_ms: Each further token takes this many milliseconds on average.
      predicted_output_tokens_per_s_per_gpu: Each GPU generates this many tokens a second.

  - title: Trace files
    table: trace
    intro: >-
      The key `trace` names a CSV with one request in each row. All three columns are required, under any of their
      names. The rows may be in any order, and the file may be as a spreadsheet saved it. A request without input tokens
      or without output tokens is left out, with a note. Arrivals that could be a spreadsheet's numbers for dates, such
      as 45292.5, are refused unless the column's name gives their unit.
    meanings:
      arrival_s: >-
        The request arrives at this time, in seconds or as a date such as `2025-01-31 23:59:59.5`. Under a name that
        ends in `_ms`, the time is in milliseconds.
      input_len: The prompt has this many tokens.
      output_len: The request generates this many tokens.
