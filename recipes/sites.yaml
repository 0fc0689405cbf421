# Three sites that go on while any two are up. Each runs this recipe, as docs/guides/sites.md shows:
#
#   diloco-sparse run sites site.bucket=s3://bucket/run site.island=aws-east
name: sites
islands: [aws-east, aws-west, azure]  # An island's place in this list picks its shard of the data.
rounds: 100
sync_every: 8
eval_every: 10
checkpoint_every: 10
key_file: run.key
site:
  island: ???
  min_islands: 2
