{
  description = "Compare SFT, GRPO and on-policy distillation, with proof that each run really trained";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixpkgs-unstable";

  outputs = { self, nixpkgs }:
    let
      # Nix supplies Python and the tools; pip installs the packages from the same lock as everywhere else.
      pkgs = nixpkgs.legacyPackages.x86_64-linux;
      # pip compiles pycosat, and Triton its launchers.
      tools = [ pkgs.python311 pkgs.gcc pkgs.gnumake pkgs.git pkgs.bubblewrap pkgs.coreutils ];
      # NixOS keeps the GPU's driver here. Triton would look for it with /sbin/ldconfig, which NixOS lacks.
      driver = "/run/opengl-driver/lib";
      # What wheels expect of a system.
      libraries = "${pkgs.lib.makeLibraryPath [ pkgs.stdenv.cc.cc.lib pkgs.zlib ]}:${driver}";

      run = pkgs.writeShellApplication {
        name = "tuneproof-run";
        runtimeInputs = tools;
        text = ''
          export LD_LIBRARY_PATH="${libraries}" TRITON_LIBCUDA_PATH="${driver}"
          venv="''${XDG_CACHE_HOME:-$HOME/.cache}/tuneproof/nix/$(basename "${self}")"
          if [ ! -e "$venv/ready" ]; then
            python3 -m venv --clear "$venv"
            "$venv/bin/pip" install --compile --constraint "${self}/envs/trl.lock" "${self}[trl,nf4]"
            touch "$venv/ready"
          fi
          [ "$#" -gt 0 ] || set -- "${self}/pipelines/quickstart/pipeline.toml"
          exec "$venv/bin/tuneproof" run "$@"
        '';
      };
    in
    {
      devShells.x86_64-linux.default = pkgs.mkShell {
        packages = tools;
        LD_LIBRARY_PATH = libraries;
        TRITON_LIBCUDA_PATH = driver;
      };

      apps.x86_64-linux.default = {
        type = "app";
        program = "${run}/bin/tuneproof-run";
      };
    };
}
