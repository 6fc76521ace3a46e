"""FLARE's own homomorphic FedAvg, for flare.py: its provisioning, its job, and a site's script."""

import json
import subprocess
import sys
from pathlib import Path

ADMIN = "admin@example.invalid"


def provision(host, *sites):
    participants = [
        {"name": host, "type": "server", "fed_learn_port": 8002},
        *({"name": site, "type": "client"} for site in sites),
        {"name": ADMIN, "type": "admin", "role": "project_admin"},
    ]
    builders = "workspace.Workspace static_file.StaticFile cert.Cert he.HE signature.Signature"
    project = {
        "api_version": 3,
        "name": "peer",
        "participants": [one | {"org": "peer"} for one in participants],
        "builders": [{"path": f"nvflare.lighter.impl.{name}Builder"} for name in builders.split()],
    }
    Path("project.yml").write_text(json.dumps(project))
    subprocess.run(["nvflare", "provision", "-p", "project.yml"], check=True)
    for default in Path("workspace").rglob("resources.json.default"):
        default.write_text(default.read_text().replace("/tmp/nvflare", str(Path.cwd())))


def submit(rounds, folder):
    from nvflare.app_opt.pt.recipes.fedavg_he import FedAvgRecipeWithHE
    from nvflare.fuel.flare_api.flare_api import new_secure_session

    FedAvgRecipeWithHE(
        name="job",
        model={
            "class_path": "silomark.models.zoo.ResNet18",
            "args": {"channels": 3, "outputs": 10},
        },
        min_clients=3,
        num_rounds=int(rounds),
        train_script=__file__,
        train_args=f"train {folder}",
    ).export(".")
    session = new_secure_session(ADMIN, f"workspace/peer/prod_00/{ADMIN}", timeout=120)
    session.monitor_job(session.submit_job(str(Path("job").resolve())))
    session.close()


def train(folder):
    import nvflare.client as flare

    from silomark.jobs.preparing import prepare_study

    flare.init()
    learner = prepare_study(Path(folder, "study.toml")).learner(flare.get_site_name())
    learner.adopt(learner.statistics())
    while flare.is_running():
        received = flare.receive()
        learner.model.load_state_dict(received.params)
        learner.train(received.current_round + 1)
        steps = {"NUM_STEPS_CURRENT_ROUND": 1}
        flare.send(flare.FLModel(params=learner.model.state_dict(), meta=steps))


if __name__ == "__main__":
    {"provision": provision, "submit": submit, "train": train}[sys.argv[1]](*sys.argv[2:])
