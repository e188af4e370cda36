#!/bin/sh
# Make a folder of text files searchable. Each file is split into parts that fit the model, and the
# output has the file's name beside the start, the end and the vector of each part.
#
# With Redis running, and jitney installed with its [all] extra:
#
#     jitney worker embed --option long_text=split &     # serves the queue "embed"
#     ./embed_folder.sh notes/ parts.parquet             # or parts.jsonl
set -eu

job=$(jitney job submit embed "$1" --format text)
echo "From here on the job needs no client. To come back: jitney job fetch embed $job" >&2

# Status 3 means that some files failed. Their rows hold the error, and the others their parts.
jitney job fetch embed "$job" --output "$2" || [ $? = 3 ]
jitney job status embed "$job"
jitney job delete embed "$job"
