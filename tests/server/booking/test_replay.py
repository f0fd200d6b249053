from benchmarks import replay
from benchmarks.replay import HOUR, Job


def test_a_small_job_passes_a_large_one_only_under_labctl(db):
    sizes = [(8, 4), (8, 4), (4, 4), (8, 1), (1, 1)]
    jobs = [Job(number, number, gpus, hours * HOUR) for number, (gpus, hours) in enumerate(sizes)]
    starts = {name: [found.get(job) for job in jobs] for name, found in replay.compare(jobs)}
    assert starts["Queue, labctl"] == [0, 1, 2, 4 * HOUR, 4]
    assert starts["Queue, FCFS"] == [0, 1, 2, 4 * HOUR, 4 * HOUR]
    assert starts["Calendar, labctl"] == starts["Calendar, FCFS"] == [0, 1, None, 3, None]


def test_the_shipped_workload_never_runs_on_more_gpus_than_there_are(db):
    jobs = replay.read(replay.WORKLOAD)[:60]
    for name, starts in replay.compare(jobs):
        assert "Calendar" in name or len(starts) == len(jobs)
        for job, start in starts.items():
            running = sum(
                other.gpus for other, since in starts.items() if since <= start < since + other.seconds
            )
            assert start >= job.arrival and running <= replay.HOSTS * replay.GPUS
