# Run it twice from the folder above. Neither job goes on until both have installed their package.
name: area
workdir: area
resources: {cpus: 500m}
timeout: 2m
setup: uv pip install --quiet --editable . && touch ~/results/installed-$POOLFORM_JOB_ID
run: |
  until [ "$(ls ~/results/installed-* | wc -l)" -ge 2 ]; do sleep 0.1; done
  echo "$(python -m area) on $POOLFORM_WORKER" > area.txt
