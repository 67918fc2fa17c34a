import argparse
import sys

from . import check_seeds, random_case
from .ordered import random_ordered_workload, random_sized_ordered_workload
from .sizes import random_sized_workload
from .workloads import random_workload

parser = argparse.ArgumentParser(description="Check random workloads under random schedules.")
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=1000)
parser.add_argument("--target", default="native", help="any target that this machine can run")
parser.add_argument("--ordered", action="store_true", help="draw scans, recurrences, scatters and sorts")
parser.add_argument("--sizes", action="store_true", help="draw run-time sizes and updates in place")
parser.add_argument("--show", type=int, metavar="SEED", help="print one case, and check nothing")
options = parser.parse_args()
draw = random_ordered_workload if options.ordered else random_workload
if options.sizes:
    draw = random_sized_ordered_workload if options.ordered else random_sized_workload

if options.show is not None:
    print(random_case(options.show, draw))
    sys.exit()
report = check_seeds(range(options.first, options.first + options.count), options.target, draw=draw)
print(report)
sys.exit(bool(report.failures))
