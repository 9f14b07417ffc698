"""Builds the stand-ins for the CUDA wheels of the Python that runs it, into PREFIX/emulator."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
SITE = Path(sysconfig.get_path("purelib"))
CORE = ("core.c", "memory.c", "streams.c")
NVML_NOT_SUPPORTED = 3

# A function's name, and its symbol version if it has one.
Functions = dict[str, str]


def find(*patterns: str) -> Path:
    for pattern in patterns:
        if found := sorted(SITE.glob(pattern)):
            return found[0]
    sys.exit(f"{SITE} has no {patterns[0]}, which a CUDA build of vLLM brings")


def run(*words: object) -> str:
    return subprocess.run(map(str, words), check=True, stdout=subprocess.PIPE, text=True).stdout


def functions(path: Path, *options: str, pattern: str = "") -> Functions:
    found = {}
    for line in run("nm", "--defined-only", *options, path).splitlines():
        _, kind, symbol = line.split()
        if kind in "TW" and re.match(pattern, symbol):
            found[symbol.partition("@")[0]] = symbol.partition("@@")[2]
    return found


class Build:
    def __init__(self, out: Path, scratch: Path) -> None:
        self.out, self.scratch = out, scratch

    def compile(self, source: Path, *options: object) -> Path:
        target = self.scratch / f"{source.stem}.o"
        run("gcc", "-c", "-O1", "-g", "-fPIC", "-Wall", *options, source, "-o", target)
        return target

    def link(self, soname: str, *inputs: object) -> None:
        new = self.scratch / soname
        run("gcc", "-shared", "-o", new, f"-Wl,-soname,{soname}", "-Wl,-Bsymbolic", *inputs)
        # By a rename, since a running process may have the old one mapped.
        new.replace(self.out / soname)

    def stand_in(
        self,
        source: str,
        soname: str,
        names: Functions,
        *options: object,
        result: int = 0,
        behind: Path | None = None,
    ) -> None:
        """Builds a library of `names`. Those that `source` lacks are logged and return `result`."""
        written = self.compile(HERE / "src" / source, *options)
        lines = ["int ng_default(const char *, int, char *);"]
        for name in sorted(names.keys() - functions(written).keys()):
            body = f'static char seen; return ng_default("{name}", {result}, &seen);'
            lines.append(f"int {name}(void) {{ {body} }}")
        defaults = self.scratch / f"defaults_{source}"
        defaults.write_text("\n".join(lines) + "\n")
        inputs = [written, self.compile(defaults, "-O0", "-g0")]
        inputs += [f"-L{self.out}", "-lnullgpu", "-Wl,-rpath,$ORIGIN", "-ldl"]
        if version := next(filter(None, names.values()), None):
            script = self.scratch / f"{source}.map"
            script.write_text(f"{version} {{ global: *; }};\n")
            inputs.append(f"-Wl,--version-script={script}")
        if behind:
            inputs += ["-Wl,--no-as-needed", behind, f"-Wl,-rpath,{behind.parent}"]
        self.link(soname, *inputs)

    def replace(self, source: str, library: str, pattern: str, *options: object) -> str:
        """Builds a stand-in with the name and the functions of a wheel's library."""
        real = find(f"nvidia/**/{library}.so.*")
        self.stand_in(source, real.name, functions(real, "-D", pattern=pattern), *options)
        return real.name

    def libraries(self) -> None:
        headers = find("nvidia/**/cuda_runtime_api.h").parent
        crt = find("nvidia/**/crt/host_defines.h", "triton/**/crt/host_defines.h")
        include = ("-isystem", headers, "-isystem", crt.parents[1])
        nccl = re.findall(r"define NCCL_VERSION_CODE (\d+)", find("nvidia/**/nccl.h").read_text())
        core = [self.compile(HERE / "src" / name) for name in CORE]
        self.link("libnullgpu.so", *core, "-lpthread")

        # Wheels find these four by their own RPATH, so only LD_PRELOAD comes before it.
        preloaded = [
            self.replace("runtime.c", "libcudart", "_*cuda", *include),
            self.replace("cublas.c", "libcublas", "cublas"),
            self.replace("cublaslt.c", "libcublasLt", "cublas"),
            self.replace("nccl.c", "libnccl", "p?nccl", f"-DNCCL_VERSION={nccl[0]}"),
        ]
        (self.out / "preload").write_text("\n".join(preloaded))

        header = run("gcc", "-E", "-P", *include, "-x", "c", headers / "cuda.h")
        declared = dict.fromkeys(re.findall(r"CUresult +(cu\w+) *\(", header), "")
        self.stand_in("driver.c", "libcuda.so.1", declared, *include)
        if not (self.out / "libcuda.so").is_symlink():
            (self.out / "libcuda.so").symlink_to("libcuda.so.1")

        binding = find("vllm/third_party/pynvml.py").read_text()
        bound = dict.fromkeys(re.findall(r'FunctionPointer\("(nvml\w+)"', binding), "")
        self.stand_in("nvml.c", "libnvidia-ml.so.1", bound, result=NVML_NOT_SUPPORTED)

        if cute := max(
            SITE.glob("nvidia_cutlass_dsl/cu*/lib/libcute_dsl_runtime.so"), default=None
        ):
            wrappers = dict.fromkeys(functions(cute, "-D", pattern=r"_cu|.*_library_once"), "")
            self.stand_in("cute.c", "libnullgpu-cute.so", wrappers, *include, behind=cute)


def main() -> None:
    out = Path(sys.prefix) / "emulator"
    out.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out) as scratch:
        Build(out, Path(scratch)).libraries()
    shutil.copyfile(HERE / "sampling.py", SITE / "null_gpu_sampling.py")
    (SITE / "null_gpu.pth").write_text("import null_gpu_sampling; null_gpu_sampling.install()\n")


if __name__ == "__main__":
    main()
