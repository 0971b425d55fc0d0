"""What only a GPU can show, in ``make test-gpu``. CI rehearses the tests on the CPU, so that their code stays sound."""
