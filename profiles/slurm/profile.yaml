# Copy this folder, fill in the two lines under `default-resources`, and pass it with --profile.
executor: slurm
jobs: 64
# Remove this line to use the virtual environments, or the images only where they can be had.
software-deployment-method: apptainer
configfile: site.yaml

default-resources:
  # slurm_partition: gpu
  # slurm_account: my-project
  nodes: 1
  mem_mb: 8000
  runtime: 60

# GPUs are asked for by each stage's recipe. Memory is in MB, and time in minutes.
# A job of `train` also proves and evaluates. `gate` gets what `prove_and_evaluate` gets.
set-threads:
  train: 8
  prove_and_evaluate: 4
  evaluate_without_a_card: 2
set-resources:
  train:
    mem_mb: 64000
    runtime: 600
  prove_and_evaluate:
    mem_mb: 32000
    runtime: 120
  evaluate_without_a_card:
    runtime: 120

# Slurm queues a preempted job again, and Snakemake one that was cancelled or out of time. Both resume.
slurm-requeue: true
retries: 3
latency-wait: 60
# The default needs Slurm's accounting, and hangs without it.
slurm-status-command: squeue
