#!/bin/bash
# A broker, a producer on each node, and your trainers, in one allocation. All end when the trainers do.
#   sbatch --nodes 4 --ntasks-per-node 8 --cpus-per-task 12 deploy/slurm.sbatch pipeline.py:train python train.py
# The trainers call fl.subscribe("train"), which finds the broker and the ranks by itself.
#SBATCH --job-name=feedline
set -euo pipefail

if (($# < 2)); then
    echo "usage: sbatch slurm.sbatch 'FILE.py:ATTRIBUTE...' COMMAND..." >&2
    exit 2
fi
read -ra targets <<<"$1"
shift

# In the submit folder, which every node must see.
folder=$(mktemp -d "$PWD/.feedline-$SLURM_JOB_ID-XXXXXX")
export FEEDLINE_KEY_FILE=$folder/key
daemons=()
trap 'kill "${daemons[@]}" 2>/dev/null || true; wait; rm -rf "$folder"' EXIT

# On any free port, since jobs may share this node. The log says which.
: >"$folder/broker.log"
feedline broker --bind 0.0.0.0:0 --state "$folder/state" 2> >(tee "$folder/broker.log" >&2) &
daemons+=($!)
until port=$(grep -oP 'listening on 0\.0\.0\.0:\K\d+' "$folder/broker.log"); do
    kill -0 "${daemons[0]}"
    sleep 0.1
done
export FEEDLINE_BROKER=$SLURMD_NODENAME:$port

# Producers share the trainers' CPUs, and start a worker for each that the job has on their node.
srun --overlap --nodes "$SLURM_JOB_NUM_NODES" --ntasks "$SLURM_JOB_NUM_NODES" --ntasks-per-node 1 \
    --cpus-per-task "${PRODUCER_CPUS:-$SLURM_CPUS_ON_NODE}" --gres none --kill-on-bad-exit=0 \
    feedline produce "${targets[@]}" &
daemons+=($!)

srun --overlap --cpus-per-task "${SLURM_CPUS_PER_TASK:-1}" --kill-on-bad-exit=1 "$@" &
daemons+=($!)

# Whichever ends first ends the job: with no broker or no producers, the trainers would wait out the allocation.
wait -n "${daemons[@]}"
if kill -0 "${daemons[2]}" 2>/dev/null; then
    echo "the broker or the producers stopped before the trainers did" >&2
    exit 1
fi
