"""What the Snakefile calls. rounds.py plans, launch.py hands the jobs to Snakemake, and finish.py reports."""
