import numpy as np

from trtllm_dyndraft.core.policy import Choice, Load
from trtllm_dyndraft.trtllm.reporting import StatsPipe, StatsWriter
from trtllm_dyndraft.trtllm.steps import StepOutcome


def write_step(writer, index):
    choice, drafted, accepted = Choice(2, goodputs={2: 50.0}), np.array([2, 2]), np.array([2, 1])
    writer.write_step(StepOutcome(Load(2, 2), choice, drafted, accepted, index=index), 2, 0)


def test_the_history_is_bounded_and_returned_once():
    pipe, log = StatsPipe(max_iterations=3), []
    writer = StatsWriter([pipe.path], 0, log.append)
    for index in range(5):
        write_step(writer, index)
    history = pipe.pop_stats()
    writer.close()
    pipe.close()
    assert [stats["iter"] for stats in history] == [2, 3, 4]
    assert history[0]["predictedGoodput"] == {2: 50.0}
    assert pipe.pop_stats() == [] and not pipe.path.exists()
    assert "{2: 5}, acceptance length 2.50" in log[0]


def test_a_closed_pipe_or_an_invalid_path_affects_no_other_file(tmp_path, caplog):
    pipe = StatsPipe(max_iterations=3)
    writer = StatsWriter([pipe.path, tmp_path, tmp_path / "new/b"], 0, print)
    pipe.close()
    write_step(writer, 0)
    writer.close()
    assert len((tmp_path / "new/b").read_text().splitlines()) == 1
    assert "reports no stats" in caplog.text
