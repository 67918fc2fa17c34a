import time

from kernelfarm.tuner.farm.queues import MAX_ATTEMPTS, JobQueue


def test_one_outage_costs_a_job_one_attempt_however_many_leases_it_ended():
    queue, before_the_outage = JobQueue(), time.monotonic()
    queue.submit("job")
    assert all(queue.retry(*queue.take(1), alive_at=before_the_outage) for _ in range(2 * MAX_ATTEMPTS))
    later = [queue.retry(*queue.take(1), alive_at=time.monotonic()) for _ in range(MAX_ATTEMPTS - 1)]
    assert later == [True] * (MAX_ATTEMPTS - 2) + [False]
