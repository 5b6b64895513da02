import functools
import time

import pytest

from comfy_sear.gguf.making.overlap import in_order


@pytest.mark.parametrize("workers", [0, 3])
def test_results_come_in_order_and_only_a_few_jobs_run_ahead(workers):
    started = []

    def job(number):
        started.append(number)
        time.sleep(0.01 * (number % 3 == 0))
        return 1 // (20 - number) or number

    with pytest.raises(ZeroDivisionError), in_order([functools.partial(job, n) for n in range(99)], workers) as results:
        for number, result in enumerate(results):
            assert result == (number if number < 19 else 1) and len(started) <= number + 1 + workers
    assert number == 19 and len(started) <= 21 + workers
