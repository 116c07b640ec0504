#!/bin/bash
{% for directive in directives %}
#SBATCH {{ directive }}
{% endfor %}

{% if modules %}
module load {{ modules | words }} || exit
{% endif %}
{% for name, value in environment.items() %}
export {{ name }}={{ value | word }}
{% endfor %}
{% if caches %}
mkdir -p {{ caches | word }} || exit
{% endif %}

# The command's options as they were when it was queued.
options={{ logs | word }}/$SLURM_JOB_ID.yaml
printf %s {{ options | word }} >"$options" || exit

# The nodes meet on the first, at a port that follows from the job's number and is not in use.
first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export NNODES=$SLURM_JOB_NUM_NODES
export MASTER_ADDR=$(sinfo --all --noheader --Node --nodes="$first" --format=%o | head -n 1)
export MASTER_PORT=$((20000 + SLURM_JOB_ID % 10000))
while grep -qs ":$(printf %04X $MASTER_PORT) " /proc/net/tcp /proc/net/tcp6; do
    MASTER_PORT=$((20000 + (MASTER_PORT + 1009) % 10000))
done

# The first node to end badly decides the job's status: srun then kills the others, whose statuses mean nothing.
export FIRST_STATUS={{ logs | word }}/.$SLURM_JOB_ID-${SLURM_RESTART_COUNT:-0}.status

# Slurm signals this shell alone, which passes the signals on. The command's pid and status come through a
# pipe, because `wait` can lose the status of a process that ends just as a signal arrives.
# Enroot can set RANK and the like in a container, and the command would then take itself for a node's only rank.
# Status 75 means that the work was stopped and can carry on. It must not make srun kill the first node, which saves.
on_each_node='unset RANK LOCAL_RANK WORLD_SIZE
export NODE_RANK=$SLURM_NODEID
run() {
    trap : USR1 TERM
    (echo $BASHPID >&3; exec "$@" 3>&-)
    echo $? >&3
}
exec 4>&1
exec 3< <(run "$@" 3>&1 >&4 4>&-)
read -ru 3 pid
trap "kill -USR1 $pid 2>/dev/null" USR1
trap "kill -TERM $pid 2>/dev/null" TERM
until read -ru 3 status || (($? <= 128)); do :; done
: "${status:=1}"
((status)) && (set -o noclobber; echo $status >"$FIRST_STATUS") 2>/dev/null
exit $((status == 75 && SLURM_NODEID > 0 ? 0 : status))'

trap 'scancel --signal=USR1 "$SLURM_JOB_ID"' USR1
trap : TERM
srun {{ srun | words }} \
    bash -c "$on_each_node" embryo-dist {{ command | words }} --config "$options" &
while kill -0 $! 2>/dev/null; do wait $!; done
wait $!
status=$?
[[ -s $FIRST_STATUS ]] && ((status)) && status=$(<"$FIRST_STATUS")
rm -f "$FIRST_STATUS"
{% if resumes %}

# 138 and 143 are the same signals, USR1 and TERM, at a moment with nothing to save. A job that was
# cancelled is no longer running, and nor is one that Slurm has already requeued.
if [[ $status =~ ^(75|138|143)$ && $(squeue --noheader --jobs="$SLURM_JOB_ID" --format=%T) == RUNNING ]] &&
    ((${SLURM_RESTART_COUNT:-0} < {{ most_requeues }})); then
    echo "Requeueing job $SLURM_JOB_ID."
    scontrol requeue "$SLURM_JOB_ID"
fi
{% endif %}
exit $status
