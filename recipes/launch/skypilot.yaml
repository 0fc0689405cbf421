# One site on a spot machine. From a clone of this repository:
#
#   sky jobs launch recipes/launch/skypilot.yaml --env ISLAND=azure --env BUCKET=s3://bucket/run \
#     --secret DILOCO_SPARSE_KEY="$(cat run.key)" --secret AWS_ACCESS_KEY_ID --secret AWS_SECRET_ACCESS_KEY
#
# A machine that is preempted takes its disk with it. The next one rejoins from the bucket.
name: diloco-sparse
workdir: .
resources:
  accelerators: L4:1
  use_spot: true
  job_recovery:
    max_restarts_on_errors: 3
    recover_on_exit_codes: [75]  # The site has only waited for the others. This uses up no restart.
envs:
  ISLAND: null
  BUCKET: null
  AWS_REGION: us-east-1
secrets:
  DILOCO_SPARSE_KEY: null
  AWS_ACCESS_KEY_ID: null
  AWS_SECRET_ACCESS_KEY: null
setup: |
  uv venv --python 3.12 ~/site
  uv pip install --python ~/site '.[recipes]'
run: |
  ~/site/bin/diloco-sparse run sites key_file=null site.bucket="$BUCKET" site.island="$ISLAND"
