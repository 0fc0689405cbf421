"""`llamafactory-cli train` as an island, as the YAML's section `diloco_sparse` says."""

from llamafactory.hparams import get_train_args, read_args
from llamafactory.train.tuner import run_exp

from diloco_sparse.integrations.huggingface import SparseDiLoCoCallback


def main() -> None:
    if not isinstance(args := read_args(), dict):
        raise SystemExit(f"usage: python -m {__spec__.name} FILE.yaml [KEY=VALUE ...]")
    if args.get("stage") == "ppo":
        raise SystemExit("sites cannot use the stage ppo, whose loop is not the Trainer's")
    settings = args.pop("diloco_sparse", None)
    get_train_args(args)  # This forms the ranks' process group.
    run_exp(args, [SparseDiLoCoCallback.from_settings(settings)])


if __name__ == "__main__":
    main()
