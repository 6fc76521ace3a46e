from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp

from quickstart.task import network
from silomark.flower import FedAvg

app = ServerApp()


@app.main()
def main(grid, context):
    config = context.run_config
    silomark = {"owner": "Our consortium", "out": config["out"]}
    strategy = FedAvg(fraction_evaluate=config["fraction-evaluate"], **silomark)
    return strategy.start(
        grid=grid,
        initial_arrays=ArrayRecord(network().state_dict()),
        train_config=ConfigRecord({"lr": 0.1}),
        num_rounds=config["rounds"],
    )
