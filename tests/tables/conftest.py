from .twins import engine  # noqa: F401
