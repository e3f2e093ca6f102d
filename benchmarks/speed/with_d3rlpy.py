"""The jobs, done with d3rlpy."""

import d3rlpy
import numpy as np
from d3rlpy.preprocessing import MinMaxActionScaler, StandardObservationScaler

from benchmarks.speed import work


def offline(config):
    def job(steps, seed, turn):
        d3rlpy.seed(seed)
        states, actions, rewards, _ = work.pendulum_log()
        ends = np.arange(len(states)) % 200 == 199
        data = d3rlpy.dataset.MDPDataset(states, actions, rewards, np.zeros_like(ends), ends)
        scalers = StandardObservationScaler(), MinMaxActionScaler()
        agent = config(observation_scaler=scalers[0], action_scaler=scalers[1]).create()

        def callback(agent, epoch, step):
            if step % (steps // work.TURNS) == 0:
                turn()

        agent.fit(
            data,
            steps,
            n_steps_per_epoch=steps,
            logger_adapter=d3rlpy.logging.NoopAdapterFactory(),
            show_progress=False,
            callback=callback,
        )
        return lambda: work.mean_return("Pendulum-v1", lambda x: agent.predict(x[None])[0])

    return job


if __name__ == "__main__":
    algorithms = d3rlpy.algos
    work.serve({"td3bc": offline(algorithms.TD3PlusBCConfig), "iql": offline(algorithms.IQLConfig)})
