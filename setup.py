"""Compiles csrc, and says where the packages are. Everything else is in pyproject.toml."""

from glob import glob

from pybind11.setup_helpers import ParallelCompile, Pybind11Extension, build_ext
from setuptools import find_packages, setup
from setuptools.errors import CCompilerError, ExecError, PlatformError

# Contraction is off so that the compiler cannot round one row differently from its neighbour.
FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-pthread", "-Wall", "-Wextra"]


class BuildKernels(build_ext):
    """Builds the C++ kernels, and says what to install if that fails."""

    def run(self) -> None:
        try:
            super().run()
        except (CCompilerError, ExecError, PlatformError, OSError) as error:
            raise SystemExit(
                f"thermo-engine could not compile its CPU kernels: {error}\n"
                "It needs a C++17 compiler (GCC 11 or Clang 14, or later) and Python's headers: "
                "`apt install g++ python3-dev` on Debian or Ubuntu, `xcode-select --install` on macOS, "
                "or WSL on Windows."
            ) from error


ParallelCompile().install()
setup(
    packages=[*find_packages(include=["thermo_engine*"]), "thermo_engine.models"],
    package_dir={"thermo_engine.models": "models"},
    package_data={"": ["py.typed", "*.pyi", "*.toml", "*.html", "*.js"]},
    ext_modules=[
        Pybind11Extension(
            "thermo_engine.kernels._cpu",
            sorted(glob("csrc/**/*.cpp", recursive=True)),
            depends=sorted(glob("csrc/**/*.h", recursive=True)),
            cxx_std=17,
            extra_compile_args=FLAGS,
            extra_link_args=["-pthread"],
        )
    ],
    cmdclass={"build_ext": BuildKernels},
)
