# What the compute nodes have. Planning never asks the login node.
device: cuda
# fp32 for cards without bf16, such as the T4.
precision: bf16
# The memory of the smallest card that a job may get. Without it, planning cannot tell what fits.
# card_gib: 80

# A job asks for this many threads for each card.
threads: 8
# No job asks for longer. Set it to the partition's limit.
max_hours: 10
# false if the compute nodes cannot reach your hosted models and judges. The login node then calls them.
nodes_reach_servers: true
