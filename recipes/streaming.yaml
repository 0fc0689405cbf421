# Syncs a quarter of the model every 4 steps, and trains on while it is on the wire:
#
#   diloco-sparse run streaming
sync_every: 16
fragments: 4
fragment_sync_delay: 2
fragment_update_alpha: 0.5
