# A login shell, as in `bash -lc`, may have reset PATH.
PATH=/opt/vllm-up/bin:$PATH
