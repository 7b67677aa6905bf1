#!/bin/sh
# Creates certificates for one Dask cluster, and the settings with which Dask requires them.
#
#     sh deploy/tls.sh NEW_DIRECTORY
#     . NEW_DIRECTORY/environment    # wherever a scheduler, a worker or a client starts
set -eu
umask 077

mkdir -- "${1:?usage: tls.sh NEW_DIRECTORY}"
cd -- "$1"

create_certificate() {
    name=$1
    shift
    openssl req -x509 -days 365 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
        -subj "/CN=distlearn $name" -keyout "$name.key" -out "$name.pem" "$@"
}

# The path is quoted for the shell that reads it.
directory=$(pwd | sed "s/'/'\\\\''/g")
write_setting() {
    printf "export DASK_DISTRIBUTED__COMM__%s='%s'\n" "$1" "$2" >>environment
}

create_certificate authority -addext keyUsage=critical,keyCertSign
write_setting REQUIRE_ENCRYPTION True
write_setting DEFAULT_SCHEME tls
write_setting TLS__CA_FILE "$directory/authority.pem"

for role in scheduler worker client; do
    create_certificate $role -CA authority.pem -CAkey authority.key -addext basicConstraints=critical,CA:FALSE
    upper=$(echo $role | tr '[:lower:]' '[:upper:]')
    write_setting "TLS__${upper}__CERT" "$directory/$role.pem"
    write_setting "TLS__${upper}__KEY" "$directory/$role.key"
done

# Without its key, the authority can sign no further certificates.
rm authority.key
