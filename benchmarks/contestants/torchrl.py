"""TorchRL's MAPPO: one actor shared by the agents, and a critic that sees all their observations.

TorchRL supplies parts, so the loop here is the usual one of a collector, GAE and the clipped loss. It indexes
minibatches directly, which spares it a replay buffer. A minibatch holds whole steps, so 1,200 rows are 400
steps of three agents. A collector process on each core, with its environments in series, is slightly faster
than collecting in the main process.
"""

from functools import partial

import torch
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector, MultiSyncCollector
from torchrl.envs import PettingZooWrapper, SerialEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor
from torchrl.objectives import ClipPPOLoss, ValueEstimators

from benchmarks.environments import make_parallel
from benchmarks.stopwatch import Stopwatch
from benchmarks.workloads import HIDDEN, Workload

_GROUP = "agent"  # TorchRL groups agent_0, agent_1, ... under this key


def train(workload: Workload, stopwatch: Stopwatch, *, threads: int, collectors: int) -> None:
    torch.manual_seed(0)
    env = _make_env(workload.env_id)
    actor, loss = _make_model(env)
    optimizer = torch.optim.Adam(loss.parameters(), lr=3e-4)
    make_envs = partial(SerialEnv, workload.envs_each(collectors), partial(_make_env, workload.env_id))
    if collectors:
        make_collector = partial(MultiSyncCollector, [make_envs] * collectors, cat_results=0)
    else:
        make_collector = partial(Collector, make_envs)
    collector = make_collector(actor, frames_per_batch=workload.steps_per_update, total_frames=-1)
    torch.set_num_threads(threads)
    env_steps = 0
    for batch in collector:
        _update(batch, loss, optimizer, workload.minibatch_size // env.max_num_agents, workload.epochs)
        collector.update_policy_weights_()
        env_steps += batch.numel()
        stopwatch.lap(env_steps)
        if stopwatch.done:
            break
    collector.shutdown()


def _make_env(env_id: str) -> PettingZooWrapper:
    return PettingZooWrapper(make_parallel(env_id), categorical_actions=True)


def _make_model(env: PettingZooWrapper) -> tuple[ProbabilisticActor, ClipPPOLoss]:
    agents, features = env.observation_spec[_GROUP, "observation"].shape

    def network(output: str, size: int, centralized: bool) -> TensorDictModule:
        mlp = MultiAgentMLP(
            features,
            size,
            agents,
            centralized=centralized,
            share_params=True,
            num_cells=list(HIDDEN),
            activation_class=torch.nn.Tanh,
        )
        return TensorDictModule(mlp, in_keys=[(_GROUP, "observation")], out_keys=[(_GROUP, output)])

    actor = ProbabilisticActor(
        network("logits", env.full_action_spec[env.action_key].space.n, centralized=False),
        in_keys={"logits": (_GROUP, "logits")},
        out_keys=[env.action_key],
        distribution_class=torch.distributions.Categorical,
        return_log_prob=True,
    )
    loss = ClipPPOLoss(actor, network("value", 1, centralized=True))
    loss.set_keys(**{key: (_GROUP, key) for key in ("action", "reward", "done", "terminated", "value")})
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.99, lmbda=0.95)
    return actor, loss


def _update(batch, loss: ClipPPOLoss, optimizer: torch.optim.Adam, minibatch_steps: int, epochs: int) -> None:
    with torch.no_grad():
        loss.value_estimator(
            batch, params=loss.critic_network_params, target_params=loss.target_critic_network_params
        )
    steps = batch.reshape(-1)
    for _ in range(epochs):
        for indices in torch.randperm(len(steps)).split(minibatch_steps):
            terms = loss(steps[indices])
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
            torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
            optimizer.step()
