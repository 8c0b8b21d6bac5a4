"""What Stable-Baselines3, CleanRL and RLlib call Paceline's settings."""

_OTHER_NAMES = {
    "steps": "total_timesteps timesteps n_timesteps num_timesteps timesteps_total",
    "num_envs": "n_envs num_envs_per_env_runner num_envs_per_worker",
    "rollout_steps": "n_steps num_steps rollout_fragment_length",
    "minibatch_size": "batch_size sgd_minibatch_size",
    "epochs": "n_epochs update_epochs num_epochs num_sgd_iter",
    "learning_rate": "lr",
    "schedule": "anneal_lr lr_schedule",
    "gae_lambda": "lambda lambda_",
    "clip_range": "clip_coef clip_param",
    "value_clip": "clip_range_vf clip_vloss vf_clip_param",
    "entropy_coef": "ent_coef entropy_coeff",
    "value_coef": "vf_coef vf_loss_coeff",
    "max_grad_norm": "grad_clip",
    "target_kl": "kl_target",
    "normalize_advantages": "normalize_advantage norm_adv",
    "normalize_observations": "norm_obs observation_filter",
    "normalize_returns": "norm_reward",
    "observation_clip": "clip_obs",
    "replay_size": "buffer_size replay_buffer_size",
    "learning_starts": "num_steps_sampled_before_learning_starts start_steps",
    "updates_per_step": "gradient_steps utd_ratio",
    "target_rate": "tau",
    "actor_every": "policy_delay policy_frequency",
    "value_bins": "num_atoms n_atoms",
    "hidden": "net_arch fcnet_hiddens",
    "activation": "activation_fn fcnet_activation",
    "recurrent": "use_lstm",
    "recurrent_size": "lstm_hidden_size lstm_cell_size",
    "chunk_length": "max_seq_len",
    "share_encoder": "share_features_extractor vf_share_layers",
    "frame_stack": "n_stack",
    "env_args": "env_kwargs env_config",
    "horizon": "max_episode_steps",
    "eval_every": "eval_freq evaluation_interval",
    "eval_episodes": "n_eval_episodes evaluation_duration",
    "checkpoint_every": "save_freq checkpoint_frequency",
    "tensorboard": "tensorboard_log",
    "label": "exp_name tb_log_name",
    "device": "cuda num_gpus",
    "policy_map": "policy_mapping_fn",
    "workers": "num_env_runners num_workers num_rollout_workers",
}
_ADVICE = {
    other: f"Paceline calls it {{{name}}}."
    for name, others in _OTHER_NAMES.items()
    for other in others.split()
} | {
    "policy_kwargs": "Set {hidden}, {activation} and {initial_std} directly.",
    "model": "Set {hidden}, {activation} and {recurrent} directly.",
    "train_freq": "Set {updates_per_step}, which may be a fraction.",
    "log_std_init": "Set {initial_std}, which is its exponential.",
    "num_minibatches": "Set {minibatch_size}, which counts transitions.",
    "train_batch_size": "A batch is {num_envs} times {rollout_steps}.",
    "train_batch_size_per_learner": "A batch is {num_envs} times {rollout_steps}.",
    "normalize": "Set {normalize_observations} and {normalize_returns}, which are on by default.",
}


def advice_for(name: str, spellings: dict[str, str]) -> str:
    """Return a hint to append to an error if `name` is another library's name for a setting, else "".

    `spellings` maps each Paceline setting to how the hint writes it: as a keyword or as a flag.
    """
    advice = _ADVICE.get(name.lower().replace("-", "_"))
    return f" {advice.format_map(spellings)}" if advice else ""
