#!/bin/sh
# Runs TrainCheck on the short-step job, for comparison. Give it a virtual environment with torch and traincheck.
set -eu
export PATH="$1/bin:$PATH" PYTHONPATH="$PWD" OMP_NUM_THREADS=1
work=$(mktemp -d)
cp benchmarks/jobs.py "$work/job.py"
cd "$work"
echo "torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 job.py short_steps 200" > launch.sh

collect() {
    echo "== $*"
    traincheck-collect -p job.py -s launch.sh --models-to-track model --model-tracker-style subclass "$@" 2>&1 | grep -ao "LOOP.*"
}

echo "== bare"
sh launch.sh 2>&1 | grep -a LOOP
collect --output-dir run
echo "== analysis"
du -sh run
command time -f "infer: %e s, %M kB" traincheck-infer -f run -o invariants.json --disable-relation ConsistencyRelation > infer.log 2>&1
tail -n 1 infer.log
command time -f "check: %e s, %M kB" traincheck-check -f run -i invariants.json -o checked > check.log 2>&1
tail -n 12 check.log
