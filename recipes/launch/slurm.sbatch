#!/bin/bash
# One site as a Slurm job. From a folder with run.key, with diloco-sparse on the PATH:
#
#   ISLAND=aws-east BUCKET=s3://bucket/run sbatch slurm.sbatch
#
# Five minutes before the time limit the site saves a checkpoint, and the job is queued again.
# So is a site that has only waited for the others, which exits with 75.
#SBATCH --job-name=diloco-sparse
#SBATCH --nodes=1
#SBATCH --gpus-per-node=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=64G
#SBATCH --time=12:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

diloco-sparse run sites "site.bucket=${BUCKET:?}" "site.island=${ISLAND:?}" "$@" &
site=$!
trap 'kill "$site"; wait "$site" || scontrol requeue "$SLURM_JOB_ID"; exit' USR1
trap 'kill "$site"; wait "$site"; exit' TERM
wait "$site"
status=$?
if [ "$status" -eq 75 ]; then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
