// A right scatter_mean_div for float32 rows of 16, on the sample in the working folder.

#include <stdio.h>

enum { columns = 16 };

int main(void) {
  FILE* sums = fopen("input/src.bin", "rb");
  FILE* counts = fopen("input/count.bin", "rb");
  FILE* means = fopen("actual.bin", "wb");
  float row[columns];
  float count;
  while (fread(row, sizeof row, 1, sums) && fread(&count, sizeof count, 1, counts)) {
    for (int i = 0; i < columns; ++i) row[i] /= count == 0 ? 1 : count;
    fwrite(row, sizeof row, 1, means);
  }
  return fclose(means);
}
