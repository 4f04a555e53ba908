"""A job thread wakes seldom once it has long been idle."""

from queue import Empty, Queue

from omnifeed.store import threads


def test_a_job_thread_waits_longer_after_ten_idle_calls_and_not_after_a_job(monkeypatch):
    waits, script = [], iter([*[Empty] * 11, bool, None])

    class Scripted(Queue):
        def get(self, timeout):
            waits.append(timeout)
            if (job := next(script)) is Empty:
                raise Empty
            return job

        def task_done(self):
            pass

    monkeypatch.setattr(threads, "Queue", Scripted)
    threads.JobThread("idle", lambda: None, 1).close()
    assert waits == [*[1] * 10, 10, 10, 1]
