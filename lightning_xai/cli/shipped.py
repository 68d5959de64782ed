"""The shipped configs, by name."""

from importlib.resources import files
from pathlib import Path


def shipped_configs() -> dict[str, Path]:
    paths = (Path(str(file)) for file in files("lightning_xai.configs").iterdir())
    return {path.stem: path for path in sorted(paths) if path.suffix == ".yaml"}


def describe_configs() -> str:
    """Each config's name, beside the comment that opens it."""
    return "\n".join(
        f"  {name:<21}{path.read_text('utf-8').splitlines()[0].lstrip('# ')}"
        for name, path in shipped_configs().items()
    )


def resolve_configs(options: list[str]) -> tuple[list[str], str]:
    """The options with each config's name replaced by its path, and the first config's name."""
    resolved: list[str] = []
    names = []
    for option in options:
        if option.startswith(("--config=", "-c=")):
            flag, option = option.split("=", 1)
            resolved.append(flag)
        if resolved[-1:] in (["--config"], ["-c"]):
            option = _locate(option)
            names.append(Path(option).stem)
        resolved.append(option)
    return resolved, names[0] if names else "run"


def _locate(config: str) -> str:
    if Path(config).exists() and not Path(config).is_dir():
        return config
    shipped = shipped_configs()
    name = config.removeprefix("configs/").removesuffix(".yaml")
    if name not in shipped:
        raise FileNotFoundError(
            f"No file {Path(config).absolute()}, and no shipped config of that name. "
            f"These are shipped: {', '.join(shipped)}."
        )
    return str(shipped[name])
