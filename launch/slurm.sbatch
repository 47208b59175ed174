#!/bin/bash
# Train on Slurm, and requeue before the time limit until the run has finished:
#   sbatch --nodes 2 --gpus-per-node 4 launch/slurm.sbatch x.toml [--train.epochs 3 ...]
# Submit with looptrain's environment active, from a folder that every node sees.
#SBATCH --job-name=looptrain
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail
: "${1:?name the TOML file, as in: sbatch launch/slurm.sbatch x.toml}"

run=$(python - "$@" <<'PYTHON'
import os, sys
from looptrain import InputError, load_config
from looptrain.config.load import parse_overrides
try:
    print(os.path.expanduser(load_config(sys.argv[1], parse_overrides(sys.argv[2:])).train.output_dir))
except InputError as error:
    sys.exit(f"error: {error}")
PYTHON
) || exit 2

processes=$((SLURM_JOB_NUM_NODES * ${SLURM_GPUS_ON_NODE:-1}))
hosts=$(scontrol show hostnames "$SLURM_JOB_NODELIST")
launch=(
    --num_machines "$SLURM_JOB_NUM_NODES" --num_processes "$processes"
    --main_process_ip "${hosts%%$'\n'*}" --main_process_port "${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}"
    --mixed_precision no --dynamo_backend no  # the run's own settings decide both
)
if ((processes > 1)); then launch+=(--multi_gpu); fi

# The launcher gives a process seconds to obey a signal. A STOP file leaves it all five minutes.
out_of_time=false
ask_to_stop() {
    out_of_time=true wait_again=true
    trap wait_again=true TERM  # an export stops only at the limit's own SIGTERM, and must be requeued too
    mkdir -p -- "$run" && touch -- "$run/STOP" || true
}
trap ask_to_stop USR1

# Without a config file, the launcher would read the user's default one, which may be for another machine.
# Each node writes a blank one, and deletes it at once: it stays readable as the open descriptor 3.
on_each_node='
    set -e
    blank=$(mktemp)
    echo "distributed_type: \"NO\"" > "$blank"
    exec 3< "$blank"
    rm -- "$blank"
    exec accelerate launch --config_file /dev/fd/3 --machine_rank "$SLURM_NODEID" "$@"'
srun --kill-on-bad-exit=1 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" bash -c "$on_each_node" launch \
    "${launch[@]}" -m looptrain --config "$@" &
job=$!
# A trapped signal ends `wait` early.
wait_again=true
while $wait_again; do
    wait_again=false code=0
    wait "$job" || code=$?
done

if $out_of_time; then
    rm -f -- "$run/STOP"
    # The launcher turns every exit code into 1, so the summary tells a stop from a failure.
    if grep -q '"status": "stopped"' -- "$run/summary.json"; then
        scontrol requeue "$SLURM_JOB_ID"
        exit 0
    fi
fi
exit "$code"
