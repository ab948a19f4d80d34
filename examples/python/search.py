"""Makes the pool, shares a search out over four jobs, gathers their answers, and gives the machines back."""

from poolform.api import Stack

stack = Stack(progress=print)
stack.apply()
try:
    ids = stack.submit("python collatz.py 100000", workdir=".", name="collatz", num_jobs=4)
    jobs = stack.wait(ids, timeout="10m")
    if failed := [job.id for job in jobs if job.status != "SUCCEEDED"]:
        raise SystemExit(f"Jobs {failed} did not succeed.")
    answers = [b"".join(stack.logs(job.id, tail=1)).split() for job in jobs]
    steps, start = max((int(steps), int(start)) for steps, start in answers)
    print(f"The longest chain starts at {start} and takes {steps} steps.")
finally:
    stack.destroy(force=True)
