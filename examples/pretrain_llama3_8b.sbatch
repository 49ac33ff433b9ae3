#!/bin/bash
# A sample job that pretrains Llama 3 8B with Megatron-LM on 32 H100s. It shows what hpsearch does with a script:
#
#     hpsearch from_job=examples/pretrain_llama3_8b.sbatch
#
# hpsearch reads the script without running it, so the paths need not exist. The script was written as an example and
# has never been submitted. Its layout is a cautious first guess, with more tensor parallelism than the model needs.

#SBATCH --job-name=llama3-8b
#SBATCH --partition=gpu
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gres=gpu:h100:8
#SBATCH --exclusive
#SBATCH --time=2-00:00:00

set -euo pipefail

export CUDA_DEVICE_MAX_CONNECTIONS=1

MEGATRON=/shared/Megatron-LM
DATA=/shared/corpus/web_text_document
TOKENIZER=/shared/tokenizers/llama3
CHECKPOINTS=/shared/checkpoints/llama3-8b

TP=4
PP=2
MICRO_BATCH=1
GLOBAL_BATCH=512

MODEL_ARGS=(
    --num-layers 32
    --hidden-size 4096
    --ffn-hidden-size 14336
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 8
    --seq-length 8192
    --max-position-embeddings 8192
    --position-embedding-type rope
    --rotary-base 500000
    --normalization RMSNorm
    --swiglu
    --disable-bias-linear
    --untie-embeddings-and-output-weights
    --attention-dropout 0.0
    --hidden-dropout 0.0
)

PARALLEL_ARGS=(
    --tensor-model-parallel-size $TP
    --pipeline-model-parallel-size $PP
    --sequence-parallel
    --use-distributed-optimizer
    --overlap-grad-reduce
    --overlap-param-gather
)

TRAINING_ARGS=(
    --micro-batch-size $MICRO_BATCH
    --global-batch-size $GLOBAL_BATCH
    --train-iters 25000
    --lr 3e-4
    --min-lr 3e-5
    --lr-decay-style cosine
    --lr-warmup-iters 500
    --weight-decay 0.1
    --clip-grad 1.0
    --bf16
)

DATA_ARGS=(
    --data-path $DATA
    --split 998,1,1
    --tokenizer-type HuggingFaceTokenizer
    --tokenizer-model $TOKENIZER
    --vocab-size 128256
)

OUTPUT_ARGS=(
    --save $CHECKPOINTS
    --load $CHECKPOINTS
    --save-interval 1000
    --eval-interval 1000
    --eval-iters 10
    --log-interval 10
    --log-throughput
)

MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

srun torchrun --nnodes "$SLURM_NNODES" --nproc-per-node 8 \
    --rdzv-id "$SLURM_JOB_ID" --rdzv-backend c10d --rdzv-endpoint "$MASTER_ADDR:29500" \
    $MEGATRON/pretrain_gpt.py \
    "${MODEL_ARGS[@]}" "${PARALLEL_ARGS[@]}" "${TRAINING_ARGS[@]}" "${DATA_ARGS[@]}" "${OUTPUT_ARGS[@]}"
