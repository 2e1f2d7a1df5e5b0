from tests.engine.conftest import compilations

__all__ = ["compilations"]
