# Copy this folder, fill in the lines that are commented out here and in site.yaml, and pass it with --profile.
executor: slurm
jobs: 64
# Remove this line to use the virtual environments, or the images only where they can be had.
software-deployment-method: apptainer
configfile: site.yaml

default-resources:
  # slurm_account: my-project
  nodes: 1

# These rules' jobs take cards, and `gate` gets what `prove_and_evaluate` gets. Other jobs go to the default partition.
# Each job asks for the cards, threads, memory and time that its stages need. `mem_mb` or `runtime` here overrules that.
# set-resources:
#   train:
#     slurm_partition: gpu
#   prove_and_evaluate:
#     slurm_partition: gpu

# Slurm queues a preempted job again, and Snakemake one that was cancelled or out of time. Both resume.
slurm-requeue: true
retries: 3
latency-wait: 60
# The default needs Slurm's accounting, and hangs without it.
slurm-status-command: squeue
