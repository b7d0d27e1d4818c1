"""The tools that torchtrace is used beside."""

import lightning
import pytest
import torch
from tensorboard import context
from tensorboard.backend.event_processing import data_provider, plugin_event_multiplexer
from tensorboard.plugins import base_plugin
from tensorboard.plugins.hparams import backend_context
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests import runs
from tests.optim.helpers import flat, fresh_weights, loss_at, network, train
from torchtrace import NormalizedTDLambda
from torchtrace.training import building


class Module(lightning.LightningModule):
    def __init__(self, automatic):
        super().__init__()
        self.model, self.automatic_optimization = network(), automatic

    def configure_optimizers(self):
        return NormalizedTDLambda(self.parameters())

    def training_step(self, t):
        optimizer = self.optimizers()
        loss = loss_at(self.model, optimizer, t)
        if self.automatic_optimization:
            return loss
        optimizer.zero_grad()
        self.manual_backward(loss)
        return optimizer.step()


@pytest.mark.parametrize(
    ("automatic", "settings"),
    [(True, {}), (False, {}), (True, {"precision": "bf16-mixed", "gradient_clip_val": 0.5})],
)
def test_lightnings_wrapped_optimizer(automatic, settings):
    module, twin = Module(automatic), network()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(max_epochs=1, accelerator="cpu", **quiet, **settings).fit(module, range(4))
    clip = settings.get("gradient_clip_val", torch.inf)
    expected = train(
        twin,
        NormalizedTDLambda(twin.parameters()),
        range(4),
        lambda: torch.nn.utils.clip_grad_norm_(twin.parameters(), clip),
    )
    assert_close(flat(module.model), expected, rtol=0, atol=0.02 if settings else 1e-6)


def test_fabrics_wrapped_optimizer():
    fabric, model = lightning.Fabric(accelerator="cpu"), network()
    model, optimizer = fabric.setup(model, NormalizedTDLambda(model.parameters()))
    for t in range(4):
        optimizer.zero_grad()
        fabric.backward(loss_at(model, optimizer, t))
        optimizer.step()
    assert_close(flat(model), fresh_weights(NormalizedTDLambda, range(4)))


def test_distributed_checkpoints_carry_the_whole_state():
    model, twin = network(), network()
    optimizer, restored = NormalizedTDLambda(model.parameters()), NormalizedTDLambda(twin.parameters())
    train(model, optimizer, range(3))
    twin.load_state_dict(model.state_dict())
    set_optimizer_state_dict(twin, restored, get_optimizer_state_dict(model, optimizer))
    assert torch.equal(train(twin, restored, range(3, 6)), train(model, optimizer, range(3, 6)))


def test_the_hparams_tab_has_the_columns_of_every_run(tmp_path):
    for algo in ("sarsa_lambda", "qsigma"):
        runs.train(f"algo={algo} steps=20 evaluation.episodes=1", tmp_path / algo)
    events = plugin_event_multiplexer.EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    board = base_plugin.TBContext(data_provider=data_provider.MultiplexerDataProvider(events, str(tmp_path)))
    tab, request = backend_context.Context(board), context.RequestContext()
    experiment = tab.experiment_from_metadata(
        request,
        "",
        True,
        tab.hparams_metadata(request, ""),
        tab.hparams_from_data_provider(request, "", None),
    )
    assert {column.name for column in experiment.hparam_infos} >= {"trace", "sigma", "n", "lr"}
    assert "eval/return" in {metric.name.tag for metric in experiment.metric_infos}


class NoFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        assert torch.float64 not in [getattr(leaf, "dtype", None) for leaf in tree_leaves((args, result))], (
            function
        )
        return result


@pytest.mark.parametrize(
    "algo",
    [
        "qsigma prioritized=true learning_starts=5",
        "sarsa online=true",
        "q_lambda",
        "actor_critic",
        "nstep_td",
    ],
)
def test_a_device_without_float64_is_given_none(algo, monkeypatch):
    describe = building.describe
    monkeypatch.setattr(building, "describe", lambda env, float64: describe(env, float64=False))
    run = runs.start(f"algo={algo} env=tests.tasks:Lottery-v0 compile=eager")
    with NoFloat64():
        assert len(runs.advance(run, 20)) == 20
        assert run.policy().values(run.envs.timestep.obs).dtype == "float32"
