# Snakemake applies this profile over any other, so it names no executor and no resources.

# One run that fails does not stop the others.
keep-going: true
# Workers lock their own stages, and receipts say what is finished. Snakemake's lock would outlive a kill -9.
nolock: true
drop-metadata: true
scheduler: greedy
