#!/usr/bin/env bash
# Measure every timing in docs/. This takes about an hour on an otherwise idle machine.
set -euo pipefail
data="${TERRAFIT_TEST_DATA:?Set it to the directory of public data: see docs/performance.md}"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
run_benchmark() { echo "== $*"; python -m "benchmarks.$1" "${@:2}"; }

python build_kernels.py
forest="$data/clouds/hawaii_quarter.laz"
for file in "$data/terrain/coromandel.laz" "$data/terrain/hawaii.laz" "$data"/corpus/fr_{alps_2021,aveyron_2022}.laz "$forest"; do
  run_benchmark deliveries "$file"
done
for files in 1 4; do
  run_benchmark deliveries "$forest" --copies 2 --files $files
  run_benchmark deliveries "$forest" --copies 2 --files $files --raw
done
run_benchmark scorecard "$data/terrain/hawaii.laz" 1e7:1000 1.6e7:4000 --methods terrafit,gmt,pdal-tin --runs 2
run_benchmark scorecard 1e8:3162 --methods terrafit,gmt --runs 2
run_benchmark speed
run_benchmark updates
for step in make read grid strip make-copc window; do run_benchmark formats_speed "$work" $step; done
for step in make-more read-more; do run_benchmark formats_speed "$work" $step --rows 1000000; done
for part in water breaklines; do run_benchmark water $part; done
run_benchmark datums speed
run_benchmark uneven
run_benchmark contours
run_benchmark meshes
run_benchmark meshes 1e7:6325 --resolution 1 --formats xml
run_benchmark volume_cost --sides 700 1400 2100
run_benchmark lssvm_speed
for part in speed memory large; do run_benchmark conditioning_speed $part; done
run_benchmark st_helens "$data/st_helens/2000-09-25.tif"
run_benchmark planning
for case in 1e7:1000 1e8:3162 1e9:10000; do run_benchmark scale $case; done
run_benchmark client_share 1e8:3162
