"""`looptrain doctor`: test this machine, and print a line for each check as it ends."""

import json
from argparse import Namespace
from collections import Counter
from dataclasses import asdict

from looptrain.doctor.examine import examine
from looptrain.errors import EXIT_FAILED
from looptrain.runtime.processes import destroy_process_group
from looptrain.terminal import is_main_process, printable


def run(args: Namespace) -> int:
    checks = []
    for check in examine(args.config):
        checks.append(check)
        if is_main_process() and not args.json:
            status = "FAILED" if check.status == "failed" else check.status
            print(printable(f"{status:8}{check.name}: {check.detail}"), flush=True)
    counts = Counter(check.status for check in checks)
    if is_main_process() and args.json:
        print(json.dumps({"checks": [asdict(check) for check in checks]}, indent=2), flush=True)
    elif is_main_process():
        print(
            f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped", flush=True
        )
    destroy_process_group()
    # Only rank 0 exits with an error. If another did, the launcher could end rank 0 before it has printed.
    return EXIT_FAILED if counts["failed"] and is_main_process() else 0
