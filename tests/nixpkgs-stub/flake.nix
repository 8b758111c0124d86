# Stands in for nixpkgs offline. It has only the names that ../../flake.nix uses, and builds nothing.
{
  outputs = { self }:
    let
      make = name: attributes: derivation ({ inherit name; system = "x86_64-linux"; builder = "none"; } // attributes);
      packages = builtins.listToAttrs (map (name: { inherit name; value = make name { }; })
        [ "python311" "gcc" "gnumake" "git" "bubblewrap" "coreutils" "zlib" ]);
    in
    {
      legacyPackages.x86_64-linux = packages // {
        stdenv.cc.cc.lib = make "libstdcxx" { };
        lib.makeLibraryPath = list: builtins.concatStringsSep ":" (map (one: "${one}/lib") list);
        mkShell = make "shell";
        writeShellApplication = { name, runtimeInputs, text }: make name { inherit runtimeInputs text; };
      };
    };
}
